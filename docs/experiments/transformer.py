"""How a norm, and its place, changes the training of a 12-block Transformer.

The model predicts the next character of the language reference that ships with Python, which is
the work of the Python Software Foundation.
"""

from pydoc_data.topics import topics

import torch
from common import across, at, chart, save, sweep
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import normkit.torch as nkt

BLOCKS, WIDTH, HEADS, CONTEXT, BATCH, STEPS = 12, 32, 2, 32, 8, 240
RATES = (0.001, 0.003, 0.01, 0.03)
SEEDS = 3


class TokenBatchNorm(nkt.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


# The norm before each branch, and the norm after each residual sum.
VARIANTS = {
    "no norm": (nn.Identity, nn.Identity),
    "batch norm": (nn.Identity, TokenBatchNorm),
    "post-norm": (nn.Identity, nkt.LayerNorm),
    "pre-norm": (nkt.LayerNorm, nn.Identity),
}

words = " ".join(topics[name] for name in sorted(topics)).split()
TEXT = torch.tensor(list(" ".join(words).encode("ascii", "ignore")))
TRAINING, HELD_OUT = TEXT.tensor_split([len(TEXT) * 9 // 10])


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.before = nn.ModuleList([before(WIDTH), before(WIDTH)])
        self.after = nn.ModuleList([after(WIDTH), after(WIDTH)])
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        qkv = self.qkv(self.before[0](x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2)
        x = self.after[0](x + self.mix(attended))
        return self.after[1](x + self.down(self.up(self.before[1](x)).relu()))


class Model(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.characters = nn.Embedding(128, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block(before, after) for _ in range(BLOCKS)))
        self.head = nn.Sequential(before(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, text, count):
        """The loss on `count` random passages."""
        passages = text.unfold(0, CONTEXT + 1, 1)[torch.randint(len(text) - CONTEXT, (count,))]
        logits = self.head(self.blocks(self.characters(passages[:, :-1]) + self.positions))
        return cross_entropy(logits.flatten(0, 1), passages[:, 1:].flatten())


def run(variant, rate):
    model = Model(*VARIANTS[variant])
    model(TRAINING, BATCH).backward()
    gradients = [block.down.weight.grad.norm().item() for block in model.blocks]

    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)  # and no warm-up
    losses = torch.empty(STEPS)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = model(TRAINING, BATCH)
        loss.backward()
        optimizer.step()
        losses[step] = loss.detach()
    with torch.no_grad():
        held_out = model.eval()(HELD_OUT, 128).item()
    curve = losses.view(-1, 20).mean(1).tolist()
    return {"gradients": gradients, "curve": curve, "held out": held_out}


if __name__ == "__main__":
    results = sweep(run, VARIANTS, RATES, SEEDS)
    charts = {
        "loss": chart(
            range(20, STEPS + 1, 20),
            at(results, 0.01, "curve"),
            xlabel="step, at a learning rate of 0.01",
            ylabel="training loss",
        ),
        "rates": chart(
            RATES,
            across(results, "held out"),
            xlabel="learning rate",
            ylabel="held-out loss",
            xscale="log",
            yscale="log",
            ylim=[2.2, 14],
            yticks=[2.5, 3, 4, 6, 10],
        ),
        "gradients": chart(
            range(1, BLOCKS + 1),
            at(results, RATES[0], "gradients"),
            xlabel="block",
            ylabel="gradient norm before training",
            yscale="log",
        ),
    }
    save(__file__, charts, {f"{rate:g}": at(results, rate, "held out") for rate in RATES})
