import numpy as np

import normkit as nk

tokens = np.array([[1, 2, 3, 4], [10, 20, 30, 40], [0, 0, 0, 0]], np.float32)
weight, bias = np.ones(4, np.float32), np.zeros(4, np.float32)

y, saved = nk.layer_norm_forward(tokens, weight, bias)
g = nk.backward(y - 1, saved)  # the gradient of sum((y - 1) ** 2) / 2
print(g.x.shape, g.weight.round(2), g.bias.round(2))
