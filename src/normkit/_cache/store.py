"""Keeps machine code on disk, in files that cannot hand back the wrong code.

A file is named after all that its code depends on, so processes that race write the same thing.
It begins with a checksum of that name and the code.
"""

from __future__ import annotations

import hashlib
import logging
import re
import uuid
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import numba
from numba.misc.appdirs import user_cache_dir

_log = logging.getLogger("normkit")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_MOST_BYTES = 2**29  # in a folder; some thousands of kernels
_OWN_NAME = re.compile(r"[0-9a-f]{32}(\.tmp)?")


def _folders() -> list[Path]:
    """Numba's choices, in its order."""
    chosen = [Path(numba.config.CACHE_DIR)] if numba.config.CACHE_DIR else []
    beside_package = Path(__file__).parents[1] / "__pycache__"
    for_user = Path(user_cache_dir("numba", False))
    return [folder / "normkit" for folder in (*chosen, beside_package, for_user)]


def writable_folder() -> Path | None:
    return next(filter(_make_writable, _folders()), None)


class Entry:
    """One piece of code. Compile it and call `save` if `load` gives None.

    `label` is for the log. The `repr` of `key` must be the same in every process.
    """

    def __init__(self, label: str, *key: object) -> None:
        self._label = label
        self.name = hashlib.sha256(repr((label, key)).encode()).hexdigest()[:32]

    def load(self) -> bytes | None:
        """Looks as far as the first folder that can be written, which is where `save` writes."""
        self._path: Path | None = None
        for folder in _folders():
            if (code := self._read(folder / self.name)) is not None:
                return code
            if _make_writable(folder):
                self._path = folder / self.name
                break
        self._missed_at = perf_counter()
        return None

    def save(self, code: bytes) -> None:
        seconds, outcome = perf_counter() - self._missed_at, "no cache folder can be written"
        if self._path is not None:
            try:
                _replace(self._path, self._checksum(code) + code)
                outcome = f"saved as {self._path}"
            except OSError as error:
                outcome = f"not saved: {error}"
            with suppress(OSError):  # another process is at it, or the files are another user's
                _evict(self._path.parent)
        _log.info("compiled %s in %.1f s; %s", self._label, seconds, outcome)

    def _read(self, path: Path) -> bytes | None:
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != self._checksum(code):
            _log.warning("ignoring the damaged cache file %s", path)
            return None
        _log.debug("loaded %s from %s", self._label, path)
        return code

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self.name.encode() + code).digest()


def _evict(folder: Path) -> None:
    """What was used longest ago, as far as the file system records reads."""
    files = {path: path.stat() for path in folder.iterdir() if _OWN_NAME.fullmatch(path.name)}
    excess = sum(file.st_size for file in files.values()) - _MOST_BYTES
    for path in sorted(files, key=lambda path: max(files[path].st_atime, files[path].st_mtime)):
        if excess <= 0:
            break
        path.unlink()
        excess -= files[path].st_size


def _make_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = _draft_in(folder)
        probe.touch()
        probe.unlink()
    except OSError:
        return False
    return True


def _replace(path: Path, content: bytes) -> None:
    draft = _draft_in(path.parent)
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def _draft_in(folder: Path) -> Path:
    """Not from `tempfile`, whose files no other user can read."""
    return folder / f"{uuid.uuid4().hex}.tmp"
