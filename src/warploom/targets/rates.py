"""How fast a chip works, as far as the cost model needs to know.

`tools/record_trials.py` times schedules on a card, and `tools/score_cost_model.py --fit` fits
these numbers to the times.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace


@dataclass(frozen=True)
class Rates:
    """What one multiprocessor does in a cycle, and how many cycles it waits."""

    wgmma_multiply_adds: float
    """Of 16-bit operands. Other types go at the same number of bytes."""
    mma_multiply_adds: float
    """The same for the matrix instructions that a single warp issues."""
    float64_multiply_adds: float
    """By the matrix instruction for float64."""
    scalar_multiply_adds: float
    operations: float
    """Element-wise operations on a dot's result."""
    chained_elements: float
    """Elements of one dot's result that a lone warpgroup makes into the next dot's operand."""
    hidden_elements: float
    """The same work still takes this rate's time where other warpgroups multiply under it."""
    masked_elements: float
    """Elements of a dot's result that a mask cuts through, beyond their other work."""
    stored_elements: float
    """Elements of a tile's sums on their way out."""
    unpacked_elements: float
    """Elements of an operand that it makes from bytes, where that sets the pace."""
    l2_bytes: float
    """Its share while all multiprocessors read."""
    intake_bytes: float
    """The most that it can receive, from L2 or by multicast."""
    extra_requests: float
    """What a further request for the same 128 bytes costs, beside the first."""
    fill_bytes: float
    """A byte that TMA fills in beyond a tensor's edge takes as long as so many that it loads."""
    memory_bytes: float
    """Its share of the memory's bandwidth."""
    memory_cycles: float
    """The wait for a load that was not started ahead."""
    late_share: float
    """For how many times a block's own loads a pair of multiprocessors outlasts lone blocks."""
    fresh_reads: float
    """What it adds, in copies of the bytes, if several blocks ask L2 for what is not yet there."""
    step_cycles: float
    """What a step of a plain product adds to its loads."""
    barrier_cycles: float
    """What each warpgroup adds to other products' steps, as it awaits and releases operands."""
    chain_cycles: float
    """Each step's wait between two chained dots, which no other warpgroup hides."""
    unpack_cycles: float
    """What a step that unpacks takes besides, however many blocks run beside it."""
    promote_cycles: float
    """What a step that promotes its sums adds to its multiplies."""
    clear_cycles: float
    """The stall of a step that ends within its tile, while all warps zero the operands' rest."""
    tile_cycles: float
    """Starting a tile of a product, and awaiting its last multiply."""
    search_cycles: float
    """What a tile costs beyond that if only the device knows the bounds of its parallel loop."""
    hidden_epilogue: float
    """The share of an epilogue that passes while another team multiplies."""
    block_cycles: float
    """Starting a block that multiplies: its roles, and the wait for its first operands."""
    cluster_cycles: float
    """What that costs besides in a cluster."""
    launch_cycles: float
    dependence_cycles: float
    """In a cooperative launch, from one loop's last store until another block has loaded it."""
    part_cycles: float
    """What each part of a plain product adds to the launch that sums them."""

    source: str
    assumed: frozenset[str]
    """The fields that no timing on this chip supports."""


NUMBERS = tuple(field.name for field in fields(Rates) if field.name not in ("source", "assumed"))

HOPPER = Rates(
    wgmma_multiply_adds=2048,
    mma_multiply_adds=1024,
    float64_multiply_adds=128,
    scalar_multiply_adds=128,
    operations=84.3,
    chained_elements=14.1,
    hidden_elements=88.8,
    masked_elements=11.5,
    stored_elements=9.35,
    unpacked_elements=40,
    l2_bytes=62.9,
    intake_bytes=71.9,
    extra_requests=0.561,
    fill_bytes=1.81,
    memory_bytes=16.8,
    memory_cycles=643,
    late_share=1.5,
    fresh_reads=0.42,
    step_cycles=66,
    barrier_cycles=21.5,
    chain_cycles=482,
    unpack_cycles=340,
    promote_cycles=100,
    clear_cycles=5420,
    tile_cycles=19.2,
    search_cycles=2690,
    hidden_epilogue=0.621,
    block_cycles=163,
    cluster_cycles=716,
    launch_cycles=4580,
    dependence_cycles=3500,
    part_cycles=94,
    source="The multipliers' rates are the chip's peaks. The rest are fitted to trials on an H200.",
    assumed=frozenset({"mma_multiply_adds", "dependence_cycles"}),
)

UNMEASURED = replace(HOPPER, source="Hopper's, for want of trials.", assumed=frozenset(NUMBERS))
