"""Lets `torch.load(weights_only=True)` find the classes that pickles of format 1 name.

It looks a class up by the name in the file, and `add_safe_globals([cls])` allows only today's.
"""

from torch.serialization import add_safe_globals

from normkit._calls.saved import Gradients
from normkit._math.moments import Moments
from normkit.torch import _modules
from normkit.torch._sync import SyncBatchNorm

_RANKED = [f"{kind}Norm{rank}d" for kind in ("Batch", "Instance") for rank in (1, 2, 3)]
_FORMER_HOMES: dict[str, list[type]] = {
    "normkit._moments": [Moments],
    "normkit._operation": [Gradients],
    "normkit.torch._modules": [
        getattr(_modules, name) for name in ("LayerNorm", "RMSNorm", "GroupNorm", *_RANKED)
    ],
    "normkit.torch._sync": [SyncBatchNorm],
}
for _home, _kinds in _FORMER_HOMES.items():
    add_safe_globals([(kind, f"{_home}.{kind.__name__}") for kind in _kinds])
add_safe_globals([_modules._must_be_called])  # a hook that does nothing
