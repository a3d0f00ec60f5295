"""Each foreign layout is checked before use. If it is not as expected, calls take a plain route."""

import sys
from pathlib import Path

import jax
import pytest
import torch

from normkit._cpu.simd.words import structure
from normkit._native import layouts, shortcut, xla
from normkit.torch._recycling import bare_tensor
from tests.cpu.test_host import python

WRONG = {
    "Python": {
        "NEWEST_PYTHON": (3, 10),
        "TUPLE_HASH": 3 if layouts.TUPLE_HASH is None else None,
        **{
            name: getattr(layouts, name) + step
            for name in ("HEADER", "REFERENCES", "TYPE", "LENGTH", "TUPLE_ITEMS", "BYTES_DATA")
            for step in [-1 if name == "BYTES_DATA" else 1]
        },
    },
    "NumPy": {
        "NUMPY_ABI": 0x3000000,
        "ALIGNED": 0x200,
        "WRITEABLE": 0x800,
        "_ARRAY_TYPE": 3,
        **{
            name: getattr(layouts, name) + 1
            for name in ("DATA", "RANK", "SHAPE", "STRIDES", "DTYPE", "FLAGS")
        },
        "TYPE_AND_BYTE_ORDER": 1000,
    },
}


@pytest.fixture
def why_off(monkeypatch):
    monkeypatch.delenv(shortcut.SWITCH, raising=False)
    return shortcut.why_off.__wrapped__


def test_this_interpreter_and_its_libraries_are_known(why_off):
    assert why_off() is None
    assert layouts.tensor_describer(torch.Tensor, bare_tensor)
    xla.verify(Path(jax.ffi.include_dir()))


@pytest.mark.parametrize(("owner", "name"), [(o, name) for o in WRONG for name in WRONG[o]])
def test_a_wrong_layout_turns_the_shortcut_off(owner, name, why_off, monkeypatch):
    monkeypatch.setattr(layouts, name, WRONG[owner][name])
    assert why_off().endswith(f"layout of this {owner}")


def test_another_interpreter_turns_the_shortcut_off(why_off, monkeypatch):
    monkeypatch.setattr(sys.implementation, "name", "pypy")
    assert why_off().endswith("layout of this Python")


@pytest.mark.parametrize(
    "fields",
    [
        "device data rank_and_dtype shape strides offset",
        "data rank_and_dtype device shape strides offset",
        "data device rank_and_dtype strides shape offset",
        "data device rank_and_dtype offset strides shape",
    ],
)
def test_a_wrong_dltensor_is_noticed(fields, monkeypatch):
    monkeypatch.setattr(layouts, "DLTensor", structure(**dict.fromkeys(fields.split(), int)))
    assert layouts.tensor_describer(torch.Tensor, bare_tensor) is None


def test_another_dlpack_or_none_is_noticed(monkeypatch):
    assert layouts.tensor_describer(object, bare_tensor) is None
    monkeypatch.setattr(layouts, "DLPACK_MAJOR", 2)
    assert layouts.tensor_describer(torch.Tensor, bare_tensor) is None


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ("API_MAJOR 0", "API_MAJOR 1", "major version"),
        ("  XLA_FFI_Args args;", "  int64_t flags; XLA_FFI_Args args;", "CallFrame has other"),
        ("  XLA_FFI_DataType dtype;\n  void* data;", "  void* data;", "Buffer has other"),
        ("Extension_Type type;", "Extension_Type* type;", "Metadata_Extension has other"),
        (None, None, "missing"),
    ],
)
def test_an_unknown_xla_is_refused(before, after, reason, tmp_path, monkeypatch):
    from normkit._jax import handler

    if before:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
        (tmp_path / "xla/ffi/api").mkdir(parents=True)
        (tmp_path / "xla/ffi/api/c_api.h").write_text(header.replace(before, after))
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    with pytest.raises(RuntimeError, match=reason):
        handler._start.__wrapped__()


def test_xla_may_rename_its_extensions_as_jaxlib_0_12_does(tmp_path):
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    (tmp_path / "xla/ffi/api").mkdir(parents=True)
    renamed = header.replace("XLA_FFI_Extension_Base", "XLA_FFI_InternalExtension")
    (tmp_path / "xla/ffi/api/c_api.h").write_text(renamed)
    assert xla.verify(tmp_path) is None


@pytest.mark.thorough
def test_the_plain_routes_give_the_shortcuts_bits():
    def run(*planted, **environment):
        script = Path(__file__).with_name("workout.py")
        environment = {shortcut.SWITCH: "1"} | environment
        return python(script, *planted, **environment).splitlines()

    digest, *routes = run()
    assert routes == ["None", "builtins: True", "tensors viewed: True"]
    plain = ["builtins: False", "tensors viewed: False"]
    assert run(NORMKIT_SHORTCUT="0") == [digest, "NORMKIT_SHORTCUT=0", *plain]
    assert run("DATA") == [digest, "normkit does not know the memory layout of this NumPy", *plain]
    assert run("DLPACK_MAJOR") == [digest, "None", "builtins: True", "tensors viewed: False"]
