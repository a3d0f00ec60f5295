import numpy as np

import normkit as nk

tokens = np.array([[1, 2, 3, 4], [10, 20, 30, 40], [0, 0, 0, 0]], np.float32)
print(nk.layer_norm(tokens).round(3))
