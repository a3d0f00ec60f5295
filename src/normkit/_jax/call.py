"""A call's options, shapes and dtypes: all that is static under a trace."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from normkit._core.layout import dense
from normkit._core.operands import Inputs
from normkit._core.options import Options
from normkit._core.plan import Plan, make_plan


@dataclass(frozen=True)
class Call:
    options: Options
    forms: Any  # as `Inputs`
    wide: np.dtype  # the most precise float that JAX is set to allow

    @classmethod
    def of(cls, options: Options, arrays: dict[str, Any], wide: np.dtype) -> Call:
        found = map(arrays.get, Inputs._fields)
        forms = Inputs(*(a if a is None else dense(a.shape, np.dtype(a.dtype)) for a in found))
        return cls(options, forms, wide)

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.options, self.forms)

    def __repr__(self) -> str:
        name, *numbers = self.options
        return f"{name}{tuple(numbers)}"
