import numpy as np

import normkit as nk

x, skip = np.float32([[1, 2, 3, 4]]), np.float32([[0, 1, 0, -2]])
y, saved = nk.layer_norm_forward(x, skip=skip, activation="relu")
g = nk.backward(np.ones_like(y), saved)
print(y.round(2), g.skip)
