"""Ordinary data in every shape, layout and dtype."""

import numpy as np
import pytest

from tests.contract.cases import (
    CALLS,
    LAYOUTS,
    assert_same_bits,
    call,
    draw,
    every,
    every_dtype,
    memory_order,
)
from tests.reference import assert_within_bounds

WIDTHS = (1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 768, 1025)
ODD_CALLS = [
    call("layer", 19),
    call("layer", 1, 768),
    call("layer", 1, 1),
    call("layer", 37, 3, axis=0),
    call("layer", 3, 4, 5, axis=(0, 1, 2)),
    call("layer", 3, 4, 5, axis=(0, 2)),
    call("layer", 2, 3, 4, 5, 6, axis=(-2, 1)),
    call("layer", 3, 4, 5, 6, axis=(1, 2)),
    call("layer", 3, 1, 5, 1, axis=(1, 2)),
    call("layer", 3, 1, 5, axis=1),
    call("rms", 19),
    call("rms", 2, 96, 7, 7, axis=1),
    call("batch", 2, 3),
    call("batch", 9, 1),
    call("batch", 1, 3, 2),
    call("batch", 1, 3, given=True),
    call("batch", 3, 11, channel_axis=0),
    call("batch", 3, 4, 5, 6, channel_axis=2),
    call("batch", 2, 3, 4, 5, 6),
    call("batch", 8, 33, 7, 7),
    call("batch", 8, 33, 2, 2),
    call("batch", 8, 33, 1, 1),
    call("batch", 8, 33, 2, 2, given=True),
    call("batch", 4, 4099),
    call("group", 3, 6, 5, groups=1),
    call("group", 3, 6, 5, groups=6),
    call("group", 3, 6, groups=6),
    call("group", 1, 64, 7, 7, groups=32),
    call("group", 5, 64, 2, 2, groups=8),
    call("group", 2, 3, 6, 5, groups=2, channel_axis=2),
    call("group", 2, 4, 3, 4, 5, groups=2),
    call("instance", 2, 3, 1),
    call("instance", 1, 1, 9),
    call("instance", 3, 35, 2, 2),
    call("instance", 2, 3, 4, 5, 6),
    call("instance", 45, 37, 2, 2),
    call("instance", 150, 3, 5, 5),
    call("instance", 45, 3, 3, 5, channel_axis=-1),
    call("group", 45, 2, 2, 36, groups=4, channel_axis=-1),
    call("group", 45, 36, groups=6),
    call("layer", 13, 301, 2, 2, axis=1),
    call("layer", 3, 1301, 5, axis=1),
    call("layer", 150, 3, 15, axis=1),
    call("layer", 45, 5, 17, axis=1),
]
LARGE_CALLS = [
    call("layer", 1031, 768),
    call("layer", 100_003, 3),
    call("layer", 20_011, 17),
    call("layer", 3, 131_101),
    call("layer", 1, 1_000_003),
    call("layer", 40, 20_011),
    call("layer", 4, 96, 28, 28, axis=1),
    call("layer", 2, 3, 70_001, axis=1),
    call("layer", 70_001, 5, axis=0),
    call("rms", 1031, 256),
    call("rms", 2, 200_003),
    call("batch", 256, 1027),
    call("batch", 300_007, 1),
    call("batch", 16, 24, 28, 28),
    call("batch", 16, 24, 28, 28, given=True),
    call("batch", 2, 2, 150_001),
    call("batch", 16, 512, 7, 7),
    call("batch", 32, 4099, 2, 2),
    call("batch", 3, 100_003),
    call("group", 3, 96, 32, 32, groups=32),
    call("group", 1, 4, 100_003, groups=2),
    call("group", 37, 2048, 2, 2, groups=32),
    call("group", 1031, 320, groups=32),
    call("group", 1031, 2000, groups=2),
    call("instance", 5, 1031, 7, 7),
    call("instance", 1, 3, 331, 331),
]


@every_dtype
@every(CALLS)
def test_dtypes(backend, call, dtype):
    draw(call, dtype).check(backend)


@pytest.mark.parametrize("layout", LAYOUTS)
@every(CALLS + ODD_CALLS)
def test_layouts(backend, call, layout):
    case = draw(call, layout=layout, mean=100, sd=0.1)
    results = case.check(backend)
    if backend.keeps_layout:
        assert memory_order(results["y"]) == memory_order(results["dx"]) == memory_order(case.x)


@every_dtype
@pytest.mark.parametrize("size", WIDTHS)
def test_sizes_around_the_vector_widths(backend, size, dtype):
    for each in (
        call("layer", 11, size),
        call("rms", 11, size),
        call("layer", 2, 5, size, axis=1),
        call("batch", 11, size),
        call("batch", 3, 4, size),
        call("group", 2, 6, size, groups=2),
        call("group", 2, 3, 2 * size, groups=2, channel_axis=-1),
    ):
        draw(each, dtype, layout="offset").check(backend)


@pytest.mark.large
@every(LARGE_CALLS)
def test_large(backend, call):
    draw(call, mean=100, sd=1).check(backend)
    if len(call.shape) > 2:
        draw(call, layout="channels-last", mean=100, sd=1).check(backend)


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@every(
    [
        call("layer", 523, 515),
        call("layer", 2, 131_101),
        call("layer", 2, 48, 53, 53, axis=1),
        call("batch", 90_001, 3),
        call("batch", 9, 11, 53, 53),
        call("group", 2, 53, 53, 48, groups=4, channel_axis=-1),
    ]
)
def test_large_in_other_dtypes(backend, call, dtype):
    draw(call, dtype, mean=10, sd=1).check(backend)


@pytest.mark.parametrize("missing", [("weight",), ("bias",), ("weight", "bias")], ids="-".join)
@every(CALLS)
def test_without_parameters(backend, call, missing):
    case = draw(call)
    for name in missing:
        setattr(case, name, None)
    case.check(backend)


@pytest.mark.parametrize(
    ("dtype", "weight", "bias"),
    [
        ("float16", "float16", "float16"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float32", "bfloat16", "float16"),
        ("float64", "float32", "float16"),
        ("float32", "float64", "float32"),
        ("bfloat16", "float32", "float64"),
    ],
)
@every([call("layer", 9, 37), call("batch", 5, 6, 19), call("batch", 45, 7)])
def test_parameters_of_another_dtype(backend, call, dtype, weight, bias):
    case = draw(call, dtype)
    case.weight, case.bias = case.weight.astype(weight), case.bias.astype(bias)
    case.check(backend)


@pytest.mark.parametrize("layout", ["fortran", "gaps", "reversed", "offset"])
@every([*CALLS[:4], call("batch", 5, 6, 7, given=True), call("group", 3, 6, 5, groups=2)])
def test_parameters_in_any_layout(backend, call, layout):
    case = draw(call)
    case.weight, case.bias = LAYOUTS[layout](case.weight), LAYOUTS[layout](case.bias)
    for name in case.options.keys() & {"mean", "var"}:
        case.options[name] = LAYOUTS[layout](case.options[name])
    case.check(backend)


@every([call("layer", 6, 6, 6), call("batch", 6, 6, 6), call("group", 6, 6, 6, groups=2)])
def test_one_shape_in_turn_with_other_options(backend, call):
    """A cached plan must not serve a call that only looks like its own."""
    name = "axis" if call.norm == "layer_norm" else "channel_axis"
    for layout in ("C", "fortran", "C"):
        for axis in (1, 2):
            for eps in (1e-5, 0.5):
                draw(call, layout=layout, eps=eps, **{name: axis}).check(backend)


@every_dtype
@pytest.mark.parametrize("width", [3, 17, 64, 768, pytest.param(150_001, marks=pytest.mark.large)])
def test_a_row_does_not_depend_on_its_batch(backend, width, dtype):
    if not backend.rows_are_independent:
        pytest.skip("promised on the CPU only")
    rows = max(5, 300_000 // width)
    case = draw(call("layer", rows, width), dtype, mean=3)
    case.x[1] *= 1000
    x, dy, whole = case.x, case.dy, case.run(backend)
    for part in (slice(0, 1), slice(2, 5), slice(rows - 1, rows)):
        case.x, case.dy = x[part], dy[part]
        alone = case.run(backend)
        assert_same_bits(alone["y"], whole["y"][part])
        assert_same_bits(alone["dx"], whole["dx"][part])


@pytest.mark.large
@every([call("layer", 523, 515), call("batch", 90_001, 3), call("group", 4, 64, 999, groups=8)])
def test_bits_repeat(backend, call):
    first, second = draw(call).run(backend), draw(call).run(backend)
    for name in ("y", "dx", "dweight", "dbias"):
        assert_same_bits(first[name], second[name])


def check_copies(backend, block, elements):
    """Copies of one block have its statistics, so a small reference serves a vast array."""
    block.dy = block.x
    expected = block.expected()
    copies, length = elements // block.x.size + 2, len(block.x)
    x = backend.put(np.concatenate([block.x] * copies))

    def check(name, result):
        for copy in (0, copies // 2, copies - 2, copies - 1):
            part = backend.get(result[copy * length : (copy + 1) * length])
            assert_within_bounds(expected, **{name: part})

    y, saved = backend.call(f"{block.norm}_forward", **block.arguments(backend) | {"x": x})
    check("y", y)
    del y
    g = backend.backward(x, saved)
    check("dx", g.x)
    dweight, dbias = backend.get(g.weight) / copies, backend.get(g.bias) / copies
    assert_within_bounds(expected, dweight=dweight, dbias=dbias)


# Their odd sizes show up an index that wraps, and leave most rows unaligned.
BLOCKS = [call("layer", 101, 1031), call("batch", 101, 1031), call("batch", 3, 7, 5003)]


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@every(
    [
        *BLOCKS,
        call("layer", 64, 1024),
        call("layer", 1, 37, 2003, axis=1),
        call("group", 1, 12, 9001, groups=3),
        call("group", 1, 2003, 48, groups=3, channel_axis=-1),
    ]
)
def test_larger_than_the_caches(backend, call, dtype):
    block = draw(call, dtype)
    check_copies(backend, block, 2**27 // block.x.itemsize)


@pytest.mark.large
@every(BLOCKS)
def test_more_than_2_31_elements(backend, call, request):
    if not request.config.getoption("huge"):
        pytest.skip("needs --huge")
    check_copies(backend, draw(call, np.float16), 2**31)
