"""Gives normkit's layer classes the rules that Opacus has for PyTorch's.

Opacus looks a layer up by its exact class, and takes an unknown batch norm for private.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling


class KnownToOpacus(nn.Module):
    _judged_as: type[nn.Module]

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Opacus may be imported at any time, but it calls this just before each look-up."""
        if not is_dynamo_compiling() and (opacus := sys.modules.get("opacus.validators")):
            rules, kind = opacus.ModuleValidator, self._judged_as
            rules.VALIDATORS.setdefault(type(self), rules.VALIDATORS[kind])
            rules.FIXERS.setdefault(type(self), partial(_fixed, rules.FIXERS[kind]))
        return super().parameters(recurse)


def _fixed(fix: Callable[..., Any], layer: Any, **options: Any) -> Any:
    fixed = fix(layer, **options)
    if getattr(fixed, "fused_activation", None) != layer.fused_activation:
        raise TypeError(
            f"Opacus would drop the activation of {layer}: expected a layer without one. Build a "
            "GroupNorm with that activation in its place."
        )
    return fixed
