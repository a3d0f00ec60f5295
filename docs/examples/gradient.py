import numpy as np

import normkit as nk

x, weight, dy = np.random.default_rng(0).normal(size=(3, 5))

rstd = 1 / np.sqrt(x.var() + 1e-5)
h = (x - x.mean()) * rstd
g = dy * weight
print("formula:", (rstd * (g - g.mean() - h * (g * h).mean())).round(5))

y, saved = nk.layer_norm_forward(x, weight)
print("normkit:", nk.backward(dy, saved).x.round(5))

steps = 1e-6 * np.eye(5)
slopes = (nk.layer_norm(x + steps, weight) - nk.layer_norm(x - steps, weight)) @ dy / 2e-6
print("slopes: ", slopes.round(5))
