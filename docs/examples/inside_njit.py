import numba
import numpy as np

import normkit as nk


@numba.njit
def sublayer(x, weight):
    return x + nk.rms_norm(x, weight, eps=1e-6)


print(sublayer(np.array([[3.0, 4.0]]), np.ones(2)).round(3))
