"""Padded sequences with and without a mask.

Each of scikit-learn's digits (by Alpaydin and Kaynak, from the UCI repository) becomes the sequence
of its inked pixels, of which it has 16 to 42. A token says where its pixel is, and how dark.
"""

import torch
from common import across, at, chart, percent_wrong, save, split, sweep, train
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import one_hot, pad

import normkit.torch as nkt

LENGTHS = (42, 84, 168, 336)
WIDTH, BATCH, EPOCHS, SEEDS = 32, 32, 10, 5
# The norm, whether it gets the mask, and whether each batch is padded to a length of its own.
VARIANTS = {
    "no mask, varying length": (nkt.BatchNorm1d, False, True),
    "no mask, fixed length": (nkt.BatchNorm1d, False, False),
    "with mask": (nkt.BatchNorm1d, True, True),
    "layer norm": (nkt.LayerNorm, False, True),
}

DIGITS = load_digits()
LABELS = torch.tensor(DIGITS.target)
INK, PIXEL = torch.tensor(DIGITS.data / 16).float().sort(dim=1, descending=True, stable=True)
TOKENS = (one_hot(PIXEL, 64) * INK[..., None])[:, : LENGTHS[0]]
VALID = INK[:, : LENGTHS[0]] > 0


class Model(nn.Module):
    """Two layers that treat each token alone, then the mean over the valid tokens."""

    def __init__(self, norm, masked):
        super().__init__()
        self.embed, self.hidden = nn.Linear(64, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.first, self.second = norm(WIDTH), norm(WIDTH)
        self.head, self.masked = nn.Linear(WIDTH, 10), masked

    def normalized(self, batch, length):
        """The first norm's output with one row for each position, and which rows are valid."""
        extra = length - LENGTHS[0]
        valid = pad(VALID[batch], (0, extra)).flatten()
        x = self.embed(pad(TOKENS[batch], (0, 0, 0, extra)).flatten(0, 1))
        return self.first(x, mask=valid if self.masked else None), valid

    def forward(self, batch, length):
        x, valid = self.normalized(batch, length)
        x = self.second(self.hidden(x.relu()), mask=valid if self.masked else None).relu()
        total = (x * valid[:, None]).view(len(batch), length, WIDTH).sum(1)
        return self.head(total / VALID[batch].sum(1, keepdim=True))


def run(name, longest):
    norm, masked, varying = VARIANTS[name]
    training, held_out = split(len(LABELS))
    model = Model(norm, masked)
    lengths = torch.Generator().manual_seed(torch.initial_seed())  # leaves the shuffling alone

    def length():
        shortest = LENGTHS[0] if varying else longest
        return int(torch.randint(shortest, longest + 1, (), generator=lengths))

    with torch.no_grad():
        x, valid = model.normalized(training[:BATCH], longest)
    optimizer = torch.optim.Adam(model.parameters(), 0.03, fused=True)
    train(lambda batch: model(batch, length()), optimizer, training, LABELS, BATCH, EPOCHS)
    with torch.no_grad():
        error = percent_wrong(model.eval()(held_out, longest), LABELS[held_out])
    return {"error": error, "spread": x[valid].std().item()}


if __name__ == "__main__":
    results = sweep(run, VARIANTS, LENGTHS, SEEDS)
    axes = {"xlabel": "longest padded length", "xscale": "log"}
    charts = {
        "spread": chart(
            LENGTHS, across(results, "spread"), ylabel="standard deviation of valid tokens", **axes
        ),
        "errors": chart(LENGTHS, across(results, "error"), ylabel="held-out error (%)", **axes),
    }
    save(__file__, charts, {str(length): at(results, length, "error") for length in LENGTHS})
