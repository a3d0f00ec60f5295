from functools import reduce

import numpy as np

import normkit as nk

chunks = np.array_split(1e9 + np.arange(1000.0).reshape(500, 2), 7)
m = reduce(nk.Moments.merge, (nk.moments(chunk, axis=0) for chunk in chunks))
print(m.count, (m.mean - 1e9).round(3), m.var.round(3))

m = nk.moments([0.0, 2.0], axis=0)
print("PyTorch: mean {:.2f}, var {:.2f}".format(*nk.update_running(0, 1, m)))
keras = nk.update_running(0, 1, m, momentum=1 - 0.99, unbiased=False)
print("Keras and Flax: mean {:.2f}, var {:.2f}".format(*keras))
