"""Batch norm against layer norm as the batch shrinks.

The data is scikit-learn's copy of Alpaydin and Kaynak's optical digits, from the UCI repository.
"""

import torch
from common import across, at, chart, percent_wrong, save, split, sweep, train
from sklearn.datasets import load_digits
from torch import nn

import normkit.torch as nkt

SIZES = (2, 4, 8, 16, 32, 64)
WIDTH, EPOCHS, SEEDS = 64, 6, 5
RATE_PER_EXAMPLE = 0.01  # so that an epoch moves the weights equally far at every batch size
NORMS = {"no norm": nn.Identity, "batch norm": nkt.BatchNorm1d, "layer norm": nkt.LayerNorm}

DIGITS = load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.data / 16).float(), torch.tensor(DIGITS.target)


def run(name, size):
    training, held_out = split(len(IMAGES))
    model = nn.Sequential(
        *(nn.Linear(64, WIDTH), NORMS[name](WIDTH), nn.ReLU()),
        *(nn.Linear(WIDTH, WIDTH), NORMS[name](WIDTH), nn.ReLU()),
        nn.Linear(WIDTH, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), RATE_PER_EXAMPLE * size)
    train(lambda batch: model(IMAGES[batch]), optimizer, training, LABELS, size, EPOCHS)
    with torch.no_grad():
        return {"error": percent_wrong(model.eval()(IMAGES[held_out]), LABELS[held_out])}


if __name__ == "__main__":
    results = sweep(run, NORMS, SIZES, SEEDS)
    errors = chart(
        SIZES,
        across(results, "error"),
        xlabel="batch size",
        ylabel="held-out error (%)",
        xscale="log",
        yscale="log",
        yticks=[1, 2, 5, 10, 20, 50],
    )
    save(__file__, {"errors": errors}, {str(size): at(results, size, "error") for size in SIZES})
