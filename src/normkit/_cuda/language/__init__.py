"""The language of the kernels: tiles, and the few things that a thread can do with them.

A tile is a small two-dimensional array in one thread's registers. Its rows are chunks, each one
memory access, and its columns are that access's lanes. Tiles broadcast as NumPy's arrays do, and a
scalar takes the dtype of the tile it meets, so no literal widens anything to 64 bits.

`simulated` defines each primitive with NumPy, and `compiled` emits PTX for it.
"""

from typing import Any, TypeAlias

import numpy as np

# numba-cuda 0.30 refers to this name whenever it compiles, and NumPy 2.5 removed it.
vars(np).setdefault("row_stack", np.vstack)

from numba import cuda  # noqa: E402

Tile: TypeAlias = Any
SIMULATED = bool(cuda.config.ENABLE_CUDASIM)

if SIMULATED:
    from normkit._cuda.language.simulated import *  # noqa: F403
else:
    from normkit._cuda.language.compiled import *  # noqa: F403
