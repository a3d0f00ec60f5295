"""The files that both back ends keep their machine code in."""

import logging
import os
import sys
from pathlib import Path

import pytest

from normkit._cache import store
from normkit._cache.store import Entry

CODE = bytes(range(1, 256)) * 50


@pytest.fixture
def folders(tmp_path, monkeypatch, caplog):
    folders = [tmp_path / "first", tmp_path / "second"]
    monkeypatch.setattr(store, "_folders", lambda: folders)
    caplog.set_level(logging.INFO, "normkit")
    return folders


def compiles(*key):
    entry = Entry("kernel", *key)
    if (code := entry.load()) is None:
        entry.save(CODE)
    assert code in (None, CODE)
    return code is None


def make_read_only(folder, monkeypatch):
    """Permissions would not stop root."""
    draft_in = store._draft_in
    monkeypatch.setattr(
        store, "_draft_in", lambda at: draft_in(at / "absent" if at == folder else at)
    )


def test_each_key_is_compiled_and_logged_once(folders, caplog):
    assert [compiles(1), compiles(2), compiles(1), compiles(2)] == [True, True, False, False]
    assert [record.levelname for record in caplog.records] == ["INFO", "INFO"]
    assert all(f"saved as {file}" in caplog.text for file in folders[0].iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:4096] + bytes(4096) + b[8192:],
        lambda b: b[:1000],
        lambda b: b"",
        lambda b: 2 * b,
    ],
    ids=["zeroed", "cut", "emptied", "doubled"],
)
@pytest.mark.parametrize("read_only", [False, True])
def test_damage_costs_one_compile(folders, damage, read_only, monkeypatch, caplog):
    compiles()
    (file,) = folders[0].iterdir()
    file.write_bytes(damage(file.read_bytes()))
    if read_only:
        make_read_only(folders[0], monkeypatch)
    assert [compiles(), compiles()] == [True, False]
    assert f"damaged cache file {file}" in caplog.text


def test_a_file_under_another_name_is_not_used(folders):
    compiles(1)
    (folders[0] / Entry("kernel", 1).name).rename(folders[0] / Entry("kernel", 2).name)
    assert compiles(2)


def test_a_read_only_folder_is_read_and_the_next_takes_the_rest(folders, monkeypatch):
    compiles(1)
    make_read_only(folders[0], monkeypatch)
    assert [compiles(1), compiles(2), compiles(2)] == [False, True, False]
    assert [len(list(folder.iterdir())) for folder in folders] == [1, 1]


def test_an_empty_folder_that_can_be_written_is_a_cold_start(folders):
    compiles()
    folders.reverse()
    assert compiles()


def test_no_folder_can_be_written(folders, caplog):
    for folder in folders:
        folder.touch()
    assert [compiles(), compiles()] == [True, True]
    assert "no cache folder can be written" in caplog.text


def test_a_full_disk_leaves_nothing_behind(folders, monkeypatch, caplog):
    def write_bytes(path, content):
        path.touch()
        raise OSError("no space left")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert compiles()
    assert not list(folders[0].iterdir())
    assert "no space left" in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_other_users_can_read_the_files(folders):
    before = os.umask(0o022)
    try:
        compiles()
    finally:
        os.umask(before)
    assert [file.stat().st_mode & 0o777 for file in folders[0].iterdir()] == [0o644]


def test_a_full_folder_loses_its_own_files_that_were_used_longest_ago(folders, monkeypatch):
    monkeypatch.setattr(store, "_MOST_BYTES", int(3.5 * len(CODE)))
    for number, (read, written) in enumerate([(900, 100), (200, 200), (300, 300)]):
        assert compiles(number)
        os.utime(folders[0] / Entry("kernel", number).name, (read, written))
    (foreign := folders[0] / "notes").write_bytes(CODE)
    os.utime(foreign, (1, 1))
    assert compiles(3)
    assert foreign.exists()
    assert [compiles(number) for number in (0, 2, 3, 1)] == [False, False, False, True]
