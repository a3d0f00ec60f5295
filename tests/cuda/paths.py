"""Small calls that between them take every path of the scheduler, on the small chip."""

from dataclasses import replace

import numpy as np

from tests.contract.cases import DTYPES, add_mask, call, draw, with_gaps, with_parameters


def case(call, dtype="float32", mask=None, **options):
    drawn = draw(call, DTYPES[dtype], mean=100, **options)
    return add_mask(drawn, mask) if mask else drawn


def without(drawn, *parameters):
    return replace(drawn, **dict.fromkeys(parameters))


def chains_of_rows():
    """More rows to a team than one chain takes, with terms that round the same way each time."""
    drawn = case(call("layer", 36, 520))
    drawn.dy = np.full_like(drawn.dy, 0.1)
    return drawn


ROWS = {"rows_forward", "rows_backward", "merge_gradients"}
STRIDED = {
    "strided_moments",
    "merge_moments",
    "strided_apply",
    "strided_backward",
    "merge_gradients",
}
GIVEN = {"given_statistics", "strided_apply", "strided_backward", "merge_gradients"}

# The case, and the kernels that it must launch.
PATHS = {
    "several rows a warp": (lambda: case(call("layer", 70, 16)), ROWS),
    "several warps a row": (lambda: case(call("rms", 3, 1024), "bfloat16"), ROWS),
    "wide rows": (lambda: case(call("layer", 5, 1100)), ROWS),
    "wide halves": (lambda: without(case(call("rms", 3, 2104), "bfloat16"), "bias"), ROWS),
    "rows without parameters": (
        lambda: without(case(call("layer", 3, 520)), "weight", "bias"),
        {"rows_forward", "rows_backward"},
    ),
    "chains of rows": (chains_of_rows, ROWS),
    "unaligned rows": (lambda: case(call("layer", 5, 40), "float16", layout="offset"), ROWS),
    "fused rows": (
        lambda: case(call("add_layer", 5, 72, dropout=0.25, seed=7), "float16", "positions"),
        ROWS,
    ),
    "rows of channels": (lambda: case(call("group", 3, 6, 40, groups=2), mask="elements"), ROWS),
    "a middle axis": (lambda: case(call("layer", 2, 21, 40, axis=1), mask="positions"), ROWS),
    "runs": (lambda: case(call("batch", 5, 1, 900), "bfloat16"), STRIDED),
    "runs in groups": (
        lambda: case(call("group", 1, 4, 2400, groups=2), mask="positions"),
        STRIDED,
    ),
    "columns": (lambda: case(call("batch", 201, 40), "float16"), STRIDED),
    "folded columns": (lambda: case(call("batch", 1200, 3), mask="positions"), STRIDED),
    "columns in groups": (
        lambda: case(call("group", 2, 90, 12, groups=3, channel_axis=-1), "float64"),
        STRIDED,
    ),
    "tiny images": (lambda: case(call("batch", 20, 8, 3, 3), mask="elements"), STRIDED),
    "long rows": (lambda: case(call("add_rms", 2, 4200, dropout=0.25, seed=7)), STRIDED),
    "a long middle axis": (lambda: case(call("layer", 2, 300, 12, axis=1)), STRIDED),
    "rows with an epilogue": (
        lambda: case(
            call("add_layer", 5, 72, dropout=0.25, seed=7),
            "bfloat16",
            "positions",
            activation="gelu",
            skip=True,
        ),
        ROWS,
    ),
    "sets of rows with gaps": (
        lambda: with_parameters(case(call("layer", 2, 3, 40), layout=with_gaps), 1, 1),
        ROWS,
    ),
    "runs with an epilogue": (
        lambda: case(call("batch", 5, 1, 900), activation="relu", skip=True),
        STRIDED,
    ),
    "sets of columns with an epilogue": (
        lambda: with_parameters(
            case(call("group", 2, 40, 12, groups=3, channel_axis=-1), activation="silu"), 1, 1
        ),
        STRIDED,
    ),
    "given statistics": (lambda: case(call("batch", 5, 3, 300, given=True)), GIVEN),
}
