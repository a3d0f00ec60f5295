"""Writes the function that checks a reading's conditions and fetches its graph's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


class Refusal(BaseException):
    """Ends a reading. The layer's own `except Exception` must not go on in its place."""


def refuse(reason: str) -> NoReturn:
    raise Refusal(reason)


class Conditions:
    """Of a function of `layer`, `args` and `kwargs`."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._variables: dict[str, str] = {}
        self._constants: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        name = next((n for n, known in self._constants.items() if known is value), None)
        self._constants[name := name or f"constant{len(self._constants)}"] = value
        return name

    def variable(self, expression: str) -> str:
        if expression not in self._variables:
            self._variables[expression] = f"value{len(self._variables)}"
            self._lines.append(f"{self._variables[expression]} = {expression}")
        return self._variables[expression]

    def require(self, condition: str) -> None:
        if (line := f"if not ({condition}): return None") not in self._lines:
            self._lines.append(line)

    def function(self, results: list[str]) -> Callable[..., tuple[Any, ...] | None]:
        body = [*self._lines, f"return ({''.join(f'{name}, ' for name in results)})"]
        lines = [
            "def fetch(layer, args, kwargs):",
            "    try:",
            *(f"        {line}" for line in body),
            "    except (AttributeError, LookupError):",
            "        return None",
        ]
        scope = dict(self._constants)
        exec(compile("\n".join(lines), "<normkit conditions>", "exec"), scope)
        return scope["fetch"]
