"""Tells versions of normkit's code apart, wherever and however it is installed."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable


def digest(*places: str) -> bytes:
    """Of these packages and modules, which are named like `_cpu.simd` and `_math.dropout`."""
    return b"".join(map(_digest, places))


@cache
def _digest(place: str) -> bytes:
    *parents, name = place.split(".")
    folder = files("normkit").joinpath("/".join(parents))
    found = [entry for entry in folder.iterdir() if entry.name.partition(".")[0] == name]
    return hashlib.sha256(b"".join(_modules(found))).digest()


def _modules(entries: list[Traversable]) -> Iterator[bytes]:
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")) and not entry.name.startswith("."):
            yield entry.name.encode() + entry.read_bytes()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _modules(list(entry.iterdir()))
