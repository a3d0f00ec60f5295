"""A call's options, shapes and dtypes: all that is static under a trace."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from normkit._core.arrays import Form
from normkit._core.layout import dense
from normkit._core.plan import INPUTS, Norm, Plan, make_plan


@dataclass(frozen=True)
class Call:
    norm: Norm
    forms: tuple[Form | None, ...]
    wide: np.dtype  # the widest float that JAX is set to allow

    @classmethod
    def of(cls, norm: Norm, arrays: dict[str, Any], wide: np.dtype) -> Call:
        found = map(arrays.get, INPUTS)
        return cls(
            norm, tuple(a if a is None else dense(a.shape, np.dtype(a.dtype)) for a in found), wide
        )

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.norm, self.forms)

    @cached_property
    def inputs(self) -> dict[str, Form]:
        return {name: form for name, form in zip(INPUTS, self.forms, strict=True) if form}

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """Those that one statistic covers in an array from `split`."""
        reduced, features, _ = self.plan.roles
        if self.norm[0] != "group_norm":
            return reduced
        return tuple(axis for axis in range(1, len(self.plan.y.shape) + 1) if axis != features[0])

    def split(self, array: Any) -> Any:
        """An array of x's rank, with a group norm's channels split into groups."""
        if self.norm[0] != "group_norm":
            return array
        _, (channel,), groups = self.plan.roles
        before, (size, *after) = array.shape[:channel], array.shape[channel:]
        return array.reshape(*before, *((1, 1) if size == 1 else (groups, size // groups)), *after)

    def __repr__(self) -> str:
        return f"{self.norm[0]}{self.norm[1:]}"
