"""Imported while `torch.compile` reads a call, and no sooner: this loads the compiler."""

import torch

from normkit.torch import _context, _traced

forward = torch.compiler.allow_in_graph(_traced.forward)
backward = torch.compiler.allow_in_graph(_traced.backward)
moments = torch.compiler.allow_in_graph(_traced.moments)
update = torch.compiler.allow_in_graph(_traced.update)


@torch.library.custom_op("normkit::first_time", mutates_args=())
def first_time(fields: torch.Tensor) -> torch.Tensor:
    """Moments, or empty ones where a checkpoint outside the compiled graph runs it again."""
    return torch.zeros_like(fields) if _context.recomputing() else fields.clone()


first_time.register_fake(lambda fields: torch.empty_like(fields))
