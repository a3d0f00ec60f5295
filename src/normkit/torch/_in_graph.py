"""Imported while `torch.compile` reads a call, and no sooner: this loads the compiler."""

from collections.abc import Callable
from typing import Any

import torch

from normkit.torch import _traced
from normkit.torch._repeats import is_repeat

forward = torch.compiler.allow_in_graph(_traced.forward)
backward = torch.compiler.allow_in_graph(_traced.backward)
moments = torch.compiler.allow_in_graph(_traced.moments)
update = torch.compiler.allow_in_graph(_traced.update)


@torch.compiler.disable(
    reason="normkit checks outside the graph that the inputs of an eager `_forward` call are "
    "unchanged. For fullgraph=True, compile that call too."
)
def outside(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@torch.library.custom_op("normkit::first_time", mutates_args=())
def first_time(fields: torch.Tensor, running_mean: torch.Tensor) -> torch.Tensor:
    """Moments, or empty ones where a checkpoint outside the compiled graph runs it again."""
    return torch.zeros_like(fields) if is_repeat(running_mean) else fields.clone()


first_time.register_fake(lambda fields, running_mean: torch.empty_like(fields))
