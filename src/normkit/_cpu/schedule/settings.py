"""What a kernel is compiled for, and the numbers that it reads at run time."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np

from normkit._core.operands import BACKWARD, FORWARD, Operand
from normkit._cpu.simd.machine import LINE, VECTOR_REGISTERS
from normkit._math.epilogue import COSTLY

CHAIN = 16  # terms that may be added in a row in the compute type
SAMPLES = 32  # rows or places that give the first pivot, where a second pass would be dear
BLOCK = 16  # examples that fill whole vectors on every machine
TABLE_ROWS = 10
SWITCHES = 32  # the most values of a mask that fit a word
STRIPES = 8  # a result's memory is dealt into these, of which some may be written past the cache
LONG_STREAM = 2048  # bytes of a run that is worth writing past the cache, even with ragged ends


def bunch_size(compute: np.dtype, forward: bool) -> int:
    """A run takes about 8 registers. Forward gains more from a second run than spills cost it."""
    return max(VECTOR_REGISTERS // 2 // compute.itemsize, 1 + forward)


class Family(StrEnum):
    """Which kernel suits the way that statistics lie in memory."""

    ROWS = auto()  # each is one row
    PLANES = auto()  # a channel comes in long runs
    COLUMNS = auto()  # they lie side by side
    ACROSS = auto()  # so too, and the weight varies from row to row
    TRANSPOSED = auto()  # they are too small for a vector, so each lane takes one example


class Masking(StrEnum):
    """How the mask varies along a run."""

    NONE = auto()
    RUNS = auto()  # it is constant
    SWITCHES = auto()  # the elements have a few of its values in common
    ELEMENTS = auto()


class Variant(NamedTuple):
    """What a kernel is compiled for. Everything else is a setting."""

    family: Family
    forward: bool
    dtype: np.dtype
    compute: np.dtype
    mask: Masking
    add: bool
    drops: bool
    given: bool
    streams: bool  # the arrays exceed the caches
    streams_total: bool  # forward computes a fused add's total twice, so that it can pass them
    in_registers: bool  # rows go through both passes one bunch at a time
    repeats_parameters: bool
    unlike: tuple[tuple[str, np.dtype], ...] = ()  # as in `Problem`
    sets: bool = False
    # Where each row is a set, weight and bias have x's shape. These are their dtypes, or None.
    row_parameters: tuple[np.dtype | None, ...] = ()
    gaps: bool = False
    shares_mask: bool = False  # `Problem.shared_mask`
    sliced: bool = False  # a group's channels take turns in scratch memory
    activation: str | None = None
    skip: bool = False
    keeps_upstream: bool = False  # backward's first pass leaves z's gradient in dskip or dx
    tallies: bool = False

    @property
    def operands(self) -> tuple[Operand, ...]:
        return FORWARD if self.forward else BACKWARD

    @property
    def finds_z(self) -> bool:
        """Whether it reads the bias and the skip."""
        return self.forward or self.activation is not None

    def vectors_at_once(self, writing: bool) -> int:
        """How many it takes to hide the latency of a pass's activation, if that is long."""
        activates = writing if self.forward else not (writing and self.keeps_upstream)
        return 16 // self.compute.itemsize if activates and self.activation in COSTLY else 1

    @property
    def tallies_writing(self) -> bool:
        """Or else while it sums: a fused add lacks the registers, and dx may be absent."""
        return self.forward or self.family == Family.TRANSPOSED or not (self.add or self.given)

    @property
    def masks_elements(self) -> bool:
        return self.mask in (Masking.SWITCHES, Masking.ELEMENTS)

    @property
    def along_runs(self) -> bool:
        """Whether a run belongs to one statistic."""
        return self.family in (Family.ROWS, Family.PLANES)

    @property
    def columns_prefetch(self) -> bool:
        """Elsewhere the hardware follows the rows as well, and asking only takes time."""
        columns = self.family == Family.COLUMNS and (self.streams or self.given)
        return columns or self.family == Family.ACROSS

    @property
    def prefetches(self) -> bool:
        """Whether the loops that write ask for what comes next."""
        streams = self.streams and self.family != Family.TRANSPOSED
        return (streams or self.along_runs) and not self.sums_prefetch

    @property
    def sums_prefetch(self) -> bool:
        """Whether the loops that sum along a run do so instead, as they have more time for it."""
        costly = self.keeps_upstream and self.activation in COSTLY
        return self.streams and self.along_runs and costly


@dataclass(slots=True)
class Settings:
    """The numbers that a kernel reads at run time. All but `work` describe one set."""

    batch: int
    outer: int
    groups: int
    depth: int
    inner: int
    channels: int
    mask_batch: int = 0  # the mask's strides
    mask_outer: int = 0
    mask_group: int = 0
    mask_channel: int = 0
    mask_inner: int = 0
    mask_cycle: int = 0  # `Problem.shared_mask`
    mask_blocks_per_example: float = 0.0
    mask_cycles_per_example: float = 0.0
    sets: int = 1
    whole_sets: int = 0  # each is one task, which keeps its parameters and slot in its own scratch
    gap: int = 0
    gaps_per_element: float = 0.0

    center: int = 1
    eps: float = 0.0
    threshold: int = 0
    gain: float = 1.0
    negative_slope: float = 0.0
    weight_code: int = -1  # an index into FLOAT_NAMES, or -1 for an absent array
    bias_code: int = -1
    given_code: int = -1
    aligns_parameters: int = 0  # they are read so often that a copy is worth it
    repeats: int = 1  # of each value in that copy, where folded rows have different weights

    work: int = 0  # so many elements in long runs would take as long
    examples: int = 1  # in a unit
    tile: int = 1  # groups in a unit
    tiles: int = 1  # units side by side along the groups
    slices: int = 1  # of a group's channels
    slice_depth: int = 1
    sums: int = 1  # sums of each kind in a unit
    join: int = 1  # channels or pieces that forward sums as one
    fold: int = 1  # rows that the column family treats as one
    mask_period: int = 1  # columns after which the column family's switches repeat
    parts: int = 1
    part_rows: int = 1  # the size of a part along the outer axis ...
    part_length: int = 1  # ... and along a run
    samples: int = 0  # or else the first pivot is 0
    sample_step: int = 0  # 0: the sample is the whole statistic
    units: int = 1
    owners: int = 1  # consecutive units that have no channel in common
    slots: int = 1
    slot_tasks: int = 1  # 1, or one for each owner, or one for each kept block
    block_rows: int = CHAIN  # whose parameter gradients the row family adds in the compute type
    block_units: int = 0  # in a block, if each block is kept until the slots are merged
    slot_units: int = 1  # that each owner adds to a slot
    examples_per_plane: int = 0  # times 2**32, which saves the plane family a division

    # The transposed family sees a statistic as pieces with one weight each.
    pieces: int = 1
    piece_length: int = 1
    piece_step: int = 0
    element_step: int = 0
    mask_piece: int = 0
    mask_element: int = 0
    group_channels: int = 0  # 0 if all groups share their weights
    chained_groups: int = 1  # whose parameter gradients gather before they go to the slot
    copy_length: int = 0  # the room for each example
    spaced: int = 0  # the flat copy leaves that room too, and does not put them end to end

    cached_stripes: int = 0
    sum_ahead: int = 0  # how far to prefetch, in elements, while summing and while writing
    write_ahead: int = 0
    sum_bunched: int = 1
    write_bunched: int = 1
    spreads_rows: int = 0  # a bunch of the column family takes rows that lie far apart

    huge: int = 0  # set by backward where dy * weight is near the ends of the float range
    tiny: int = 0

    # Scratch memory: pitches in elements, then offsets in bytes. A worker's are from its own start.
    table_pitch: int = 0
    sums_pitch: int = 0
    lanes_pitch: int = 0
    chains_pitch: int = 0
    slot_pitch: int = 0
    weight_copy: int = 0
    bias_copy: int = 0
    slot_totals: int = 0
    set_bytes: int = 0  # from one set's copies and slots to the next one's
    shared_bytes: int = 0
    table: int = 0
    merged: int = 0
    partial: int = 0
    lanes: int = 0
    chains: int = 0
    worker_bytes: int = 0

    def scratch_bytes(self, workers: int) -> int:
        return LINE + self.shared_bytes + workers * self.worker_bytes  # with room to align it
