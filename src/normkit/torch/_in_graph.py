"""Imported while `torch.compile` reads a call, and no sooner: this loads the compiler."""

import torch

from normkit.torch import _traced

forward = torch.compiler.allow_in_graph(_traced.forward)
backward = torch.compiler.allow_in_graph(_traced.backward)
moments = torch.compiler.allow_in_graph(_traced.moments)
update = torch.compiler.allow_in_graph(_traced.update)
