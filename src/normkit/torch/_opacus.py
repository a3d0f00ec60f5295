"""Keeps Opacus from training with a wrong privacy guarantee or wrong gradients.

It looks a layer up by its exact class, and takes an unknown batch norm for private. And it works
out each example's gradients from the layer's first argument alone.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import is_grad_enabled, nn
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


def check_arguments(layer: Any, mask: Any) -> None:
    """For a call with a mask or a skip. A skip changes gradients only through an activation."""
    for hook in layer._forward_hooks.values():
        owner = getattr(hook, "__self__", None)
        is_opacus = type(owner).__module__.startswith("opacus.")
        if not (is_opacus and getattr(owner, "hooks_enabled", False)):
            continue
        matters = mask is not None or getattr(layer, "fused_activation", None)
        if matters and layer.training and is_grad_enabled():
            name = "skip" if mask is None else "mask"
            raise TypeError(
                f"Opacus would leave the {name} out of each example's gradients of {layer}: "
                f"expected no {name}"
            )


def _fixed(fix: Callable[..., Any], layer: Any, **options: Any) -> Any:
    fixed = fix(layer, **options)
    if getattr(fixed, "fused_activation", None) != layer.fused_activation:
        raise TypeError(
            f"Opacus would drop the activation of {layer}: expected a layer without one. Build a "
            "GroupNorm with that activation in its place."
        )
    return fixed
