"""Checks the `out` argument, and decides whether kernels may write straight to it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from normkit._core import checks
from normkit._core.arrays import Arrays
from normkit._core.backend import Array
from normkit._core.layout import fits
from normkit._core.operands import INPUTS, Role
from normkit._core.plan import Plan
from normkit._native.memo import remember


class Outs:
    def __init__(self, arrays: Arrays, plan: Plan) -> None:
        self._arrays, self._plan = arrays, plan
        self._fitting: dict[Hashable, bool] = {}

    def target(self, out: Any, inputs: tuple[Array, ...], keep: bool) -> tuple[Array, bool]:
        """`out` as an array, and whether kernels may write straight to it."""
        arrays, plan = self._arrays, self._plan
        fitting = self._fitting.get(arrays.fingerprint((out,)))
        if fitting is None:
            if not hasattr(out, "dtype") or np.isscalar(out):
                raise TypeError(f"out is a {type(out).__name__}: expected an array")
            out = arrays.accept("out", out)
            form = arrays.form(out)
            checks.out(form, plan.y)
            fitting = fits(form, plan.work)
            remember(self._fitting, arrays.fingerprint((out,)), fitting)
        if not arrays.writable(out):
            raise ValueError("out is read-only: expected a writable array")
        if 0 in plan.y.shape:
            return out, fitting
        for operand, array in zip(INPUTS, inputs, strict=False):
            if array is not None and (array is out or arrays.overlap(out, array)):
                if keep:
                    raise ValueError(
                        f"out overlaps {operand.name}, which backward needs: "
                        "expected separate memory"
                    )
                fitting &= array is out and operand.role is Role.DATA
        return out, fitting
