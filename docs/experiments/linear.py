"""A norm before a Linear layer, on features of very different scales and on features of one scale.

Both data sets are scikit-learn's copies from the UCI repository: the wines of Forina and others,
and Alpaydin and Kaynak's optical digits.
"""

from functools import partial

import torch
from common import across, at, chart, percent_wrong, save, split, sweep, train
from sklearn.datasets import load_digits, load_wine
from torch import nn

import normkit.torch as nkt

RATES = (0.0001, 0.001, 0.01, 0.1, 1, 10)
BATCH, STEPS, SEEDS = 32, 400, 5
NORMS = {
    "no norm": nn.Identity,
    "batch norm": nkt.BatchNorm1d,
    "layer norm": nkt.LayerNorm,
    "RMS norm": nkt.RMSNorm,
}


def run(data, name, rate):
    x, labels = torch.tensor(data.data).float(), torch.tensor(data.target)
    training, held_out = split(len(x))
    model = nn.Sequential(NORMS[name](x.shape[1]), nn.Linear(x.shape[1], len(data.target_names)))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    epochs = round(STEPS / (len(training) // BATCH))
    train(lambda batch: model(x[batch]), optimizer, training, labels, BATCH, epochs)
    with torch.no_grad():
        return {"error": percent_wrong(model.eval()(x[held_out]), labels[held_out])}


if __name__ == "__main__":
    charts, columns = {}, {}
    for title, data in {"wines": load_wine(), "digits": load_digits()}.items():
        results = sweep(partial(run, data), NORMS, RATES, SEEDS)
        axes = {"xlabel": "learning rate", "ylabel": f"held-out error on {title} (%)"}
        charts[title] = chart(RATES, across(results, "error"), xscale="log", **axes)
        errors = [at(results, rate, "error") for rate in RATES]
        columns[title] = {name: min((each[name] for each in errors), key=sum) for name in NORMS}
    save(__file__, charts, columns)
