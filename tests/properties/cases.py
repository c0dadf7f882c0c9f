"""A whole case from one seed: a kernel, its arguments and result, a target and a schedule."""

from __future__ import annotations

import linecache
from dataclasses import dataclass
from math import prod

import numpy as np

import warploom as wl
from warploom.kernels.accuracy import compare
from warploom.targets import Target, get_target

from . import families, integer_families, memory_families
from .drawing import Drawing, InexactError, View, aligned_copy

FAMILIES = (
    families.elementwise,
    families.whole_rows,
    families.serial_dot,
    families.serial_reduction,
    families.atomics,
    families.two_loops,
    families.chained_dots,
    families.control_flow,
    families.in_place,
    families.serial_scan,
    families.whole_dot,
    memory_families.moving_origin,
    memory_families.accumulation,
    memory_families.overlapping_arguments,
    memory_families.grid_prologue,
    integer_families.far_indices,
    integer_families.wide_windows,
    integer_families.far_bounds,
    integer_families.extreme_values,
    families.whole_rows,
    families.serial_dot,
    memory_families.moving_origin,
    memory_families.accumulation,
    integer_families.far_indices,
    families.reordered_rows,
)
"""Seeds take these in turn, so the richest stand here twice. Each kernel has one meaning."""
FAST_TARGETS = ["sm_90a"] * 3 + ["sm_80"]
TARGETS = [*FAST_TARGETS * 2, "sm_75", "sm_86", "sm_90", "sm_100", "sm_120"]
TILE_SIZES = (1, 2, 3, 5, 8, 12, 16, 24, 32, 40, 48, 64, 64, 96, 100, 128, 128, 176, 256)
FAST_TILE_SIZES = {"m": (64, 64, 128, 128, 192), "n": (32, 48, 64, 128, 176), "k": (16, 32, 64, 64)}
MOST_TILES = 24
"""It bounds the time that the emulator takes."""
MOST_TILE_ELEMENTS = 2**14


@dataclass
class Case:
    seed: int
    family: str
    drawing: Drawing
    target: Target
    schedule: wl.Schedule

    def __str__(self) -> str:
        arguments = [f"{name}: {value}" for name, value in self.drawing.arguments.items()]
        heading = f"seed {self.seed} ({self.family}) on {self.target.name} with {self.schedule}"
        return "\n".join([heading, self.drawing.source(), *arguments])

    @property
    def block_order(self) -> int | None:
        return self.seed if self.schedule.is_dynamic or self.schedule.is_stream_k else None

    def kernel(self) -> wl.Kernel:
        file, source = f"<drawn-{self.seed}>", self.drawing.source()
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        namespace = {"__name__": "drawn"}
        exec(compile(source, file, "exec"), namespace)
        return namespace["drawn"].with_schedule(self.schedule)

    def arguments(self) -> list:
        """Fresh ones. Two that share a buffer still do."""
        given = self.drawing.arguments.values()
        copies = {id(x.buffer): aligned_copy(x.buffer) for x in given if isinstance(x, View)}
        return [x.over(copies[id(x.buffer)]) if isinstance(x, View) else x for x in given]

    def check(self, run) -> None:
        """Call `run` with fresh arguments. Only the outputs' own elements may change."""
        drawing, arguments = self.drawing, self.arguments()
        run(*arguments)
        given = dict(zip(drawing.arguments, arguments, strict=True))
        views = {name: x for name, x in drawing.arguments.items() if isinstance(x, View)}
        wanted = {id(view.buffer): view.buffer.copy() for view in views.values()}
        for name, expected in drawing.expected.items():
            self._check_output(name, given[name], expected)
            views[name].over(wanted[id(views[name].buffer)])[...] = given[name]
        for name, view in views.items():
            found = _buffer_of(given[name], view).tobytes()
            assert found == wanted[id(view.buffer)].tobytes(), f"stray write in {name}"

    def _check_output(self, name: str, found: np.ndarray, expected: np.ndarray) -> None:
        if not self.drawing.exact:
            comparison = compare(found, expected)
            assert comparison.passed, f"{name} is off: {comparison}"
            return
        with np.errstate(over="ignore"):
            rounded = expected.astype(found.dtype)
        wrong = np.argwhere(found != rounded)
        if len(wrong):
            first = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{len(wrong)} of {found.size} elements of {name} are wrong, "
                f"first {name}{list(first)} = {found[first]} in place of {rounded[first]}"
            )


def _buffer_of(array: np.ndarray, view: View) -> np.ndarray:
    """The whole buffer around an argument."""
    memory = array.base
    start = array.ctypes.data - view.offset * array.itemsize - memory.ctypes.data
    return memory.view(np.uint8)[start : start + view.buffer.nbytes]


def _tiles(draw: Drawing) -> dict[str, int]:
    """Sizes for most axes: neither so small that tiles are many, nor too large for any chip."""
    choices = dict.fromkeys(draw.tiled, TILE_SIZES) | {"b": (1, 1, 2, 3)}
    if draw.fast:
        choices |= FAST_TILE_SIZES | {"b": (1,)}
    for _ in range(200):
        sizes = {axis: draw.pick(*choices[axis]) for axis in draw.tiled if draw.chance(0.85)}
        count = prod(-(-draw.sizes[axis] // size) for axis, size in sizes.items())
        held = [sizes.get(axis, size) for axis, size in draw.sizes.items() if axis != "g"]
        # No tile of a kernel with a dot has more than two of its axes.
        elements = prod(sorted(held)[-2:] if "wl.dot" in draw.source() else held)
        if count * draw.sizes.get("g", 1) <= MOST_TILES and elements <= MOST_TILE_ELEMENTS:
            return sizes
    return {}


def _schedule(draw: Drawing, target: Target) -> wl.Schedule:
    schedule = wl.Schedule()
    if draw.chance(0.25):
        return schedule
    schedule = schedule.tile(**_tiles(draw))
    if draw.chance(0.5):
        schedule = schedule.warps(draw.pick(*(4, 8) if draw.fast else (1, 2, 3, 4, 4, 8, 12)))
    if draw.chance(0.4):
        schedule = schedule.stages(draw.pick(1, 2, 3, 4))
    if draw.chance(0.3):
        schedule = schedule.persistent(draw.chance(0.8))
    if draw.chance(0.15):
        schedule = schedule.band(draw.pick(2, 3))
    if target.blocks_per_cluster > 1 and draw.chance(0.3 if draw.fast else 0.15):
        axes = [axis for axis in "mk" if axis == "m" or f"{axis} = wl.whole" in draw.source()]
        return schedule.cluster(**{draw.pick(*axes): 2})
    if schedule.is_persistent is not False and draw.chance(0.3):
        if "acc +=" in draw.source() and draw.chance(0.6):
            return schedule.stream_k()
        return schedule.persistent(dynamic=True)
    return schedule


def _changes_nothing(draw: Drawing) -> bool:
    views = {name: draw.arguments[name] for name in draw.expected}
    return all(
        (view.over(view.buffer) == draw.expected[name]).all() for name, view in views.items()
    )


def draw_case(seed: int) -> Case:
    family = FAMILIES[seed % len(FAMILIES)]
    for attempt in range(100):
        draw = Drawing(f"{seed}/{attempt}")
        try:
            family(draw)
        except InexactError:
            continue
        if _changes_nothing(draw):
            continue
        target = get_target(draw.pick(*FAST_TARGETS if draw.fast else TARGETS))
        schedule = _schedule(draw, target)
        if draw.fast and draw.chance(0.3):
            schedule = schedule.teams(2)
        return Case(seed, family.__name__, draw, target, schedule)
    raise AssertionError(f"{family.__name__} draws no usable kernel")
