import numpy as np

import normkit as nk

x = np.array([[4, 5, 6, 7], [8, 0, 0, 0]], np.float32)[..., None]  # batch, time, channel
lengths = np.array([4, 1])
mask = np.arange(4) < lengths[:, None]  # batch, time

print("no mask:", nk.batch_norm(x, channel_axis=-1)[..., 0].round(2), sep="\n")

x[~mask] = np.nan  # masked elements may hold anything
y, saved = nk.batch_norm_forward(x, channel_axis=-1, mask=mask)
print("mask:", y[..., 0].round(2), sep="\n")
print("count, mean, var:", saved.moments.count, saved.moments.mean, saved.moments.var)
