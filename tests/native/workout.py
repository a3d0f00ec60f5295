"""Takes each step that the shortcut has, and prints a digest of the results and which route ran.

`workout.py NAME` first makes that number of `layouts` wrong.
"""

import hashlib
import sys

import numpy as np

import normkit as nk
from normkit._native import layouts, library, shortcut, views

for name in sys.argv[1:]:
    setattr(layouts, name, getattr(layouts, name) + 1)


def results(rows):
    import torch

    import normkit.torch as nkt

    x, dy = np.random.default_rng(0).standard_normal((2, rows, 64), np.float32)
    layer, module = nk.BatchNorm(64), nkt.BatchNorm1d(64)
    for _ in range(2):
        for put in (np.asarray, torch.from_numpy):
            y, saved = nk.layer_norm_forward(put(x), put(x[0]))
            yield from (y, *nk.backward(put(dy), saved)[:2])
            yield nk.backward(put(dy * np.float32(5e37)), saved).x  # which takes the rescue
            yield nk.layer_norm(put(x)[::2], out=put(np.empty_like(x[::2])))
            yield nk.layer_norm(put(x).T, axis=0)
        yield from (layer(x), layer.backward(dy), layer.running_var)
        leaf = torch.tensor(x, requires_grad=True)
        module(leaf).backward(torch.from_numpy(dy))
        yield from (leaf.grad, module.running_var, module.num_batches_tracked)


digest = hashlib.sha256()
for rows in (8, 2100):
    for result in results(rows):
        digest.update(repr(np.asarray(result).strides).encode() + np.asarray(result).tobytes())
print(digest.hexdigest(), shortcut.why_off(), sep="\n")
print("builtins:", library._definitions.cache_info().currsize > 0)
print("tensors viewed:", views._tensors.describe != 0)
