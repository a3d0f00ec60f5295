import numpy as np

import normkit as nk

norm = nk.BatchNorm(1)
x = np.array([[[4, 5, 6, 7]], [[8, np.nan, np.nan, np.nan]]], np.float32)  # batch, channel, time
valid = np.array([[1, 1, 1, 1], [1, 0, 0, 0]])

y = norm(x, mask=valid)  # uses the batch's statistics, and updates the running ones
dx = norm.backward(np.ones_like(y))
norm.bias -= 0.1 * norm.bias_grad

print(norm.eval())  # from now on, calls use the running statistics
for key, value in norm.state_dict().items():
    print(key, value.round(3))
