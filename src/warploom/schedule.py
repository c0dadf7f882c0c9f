"""`Schedule`: how a kernel runs, apart from what it computes."""

from __future__ import annotations

import json
import operator
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from warploom.errors import ScheduleError

FORMAT_VERSION = 1
MAX_WARPS = 32
MAX_TEAMS = 4
MAX_COUNT = 2**30
MAX_JSON_CHARACTERS = 65536

AxisSizes = tuple[tuple[str, int], ...]

_FIELD_OF_VERB = {
    "tile": "tiles",
    "warps": "warp_count",
    "stages": "stage_count",
    "cluster": "clusters",
    "persistent": "is_persistent",
    "dynamic": "is_dynamic",
    "band": "band_depth",
    "split": "splits",
    "stream_k": "is_stream_k",
    "teams": "team_count",
}


@dataclass(frozen=True)
class Schedule:
    """An immutable set of choices. The compiler chooses whatever is left out.

    Each verb gives a new schedule:

        Schedule().tile(m=128, n=256, k=64).warps(8).stages(4).cluster(m=2).persistent()
    """

    tiles: AxisSizes = ()
    clusters: AxisSizes = ()
    warp_count: int | None = None
    stage_count: int | None = None
    is_persistent: bool | None = None
    band_depth: int | None = None
    splits: AxisSizes = ()
    is_dynamic: bool | None = None
    is_stream_k: bool | None = None
    team_count: int | None = None

    def __post_init__(self) -> None:
        for verb in ("persistent", "dynamic", "stream_k"):
            if not isinstance(on := getattr(self, _FIELD_OF_VERB[verb]), bool | None):
                raise ScheduleError(f"{verb} takes True or False, not {reprlib.repr(on)}")
        if self.is_dynamic and not self.is_persistent:
            raise ScheduleError(
                "only persistent blocks take their tiles dynamically",
                hint="use .persistent(dynamic=True)",
            )
        checked = {
            "is_dynamic": self.is_dynamic or None,
            "tiles": _axis_sizes("tile", self.tiles),
            "clusters": _axis_sizes("cluster", self.clusters),
            "splits": _axis_sizes("split", self.splits),
            "warp_count": _optional_count("warps", self.warp_count, MAX_WARPS),
            "stage_count": _optional_count("stages", self.stage_count),
            "band_depth": _optional_count("band", self.band_depth),
            "team_count": _optional_count("teams", self.team_count, MAX_TEAMS),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def tile(self, /, **sizes: int) -> Schedule:
        """Give each named axis tiles of this many positions."""
        return replace(self, tiles=(*self.tiles, *sizes.items()))

    def warps(self, count: int) -> Schedule:
        """Compute each tile with this many warps, from 1 to 32."""
        return replace(self, warp_count=count)

    def teams(self, count: int) -> Schedule:
        """Let this many sets of warps, from 1 to 4, take a persistent block's tiles in turn."""
        return replace(self, team_count=count)

    def stages(self, count: int) -> Schedule:
        """Keep this many buffers in flight for each pipelined load."""
        return replace(self, stage_count=count)

    def cluster(self, /, **blocks: int) -> Schedule:
        """Run this many blocks along each named axis as one cluster."""
        return replace(self, clusters=(*self.clusters, *blocks.items()))

    def persistent(self, on: bool = True, *, dynamic: bool = False) -> Schedule:
        """Start only as many blocks as can be resident, and let each loop over tiles.

        `dynamic` blocks take each next tile from an atomic counter. A kernel's several parallel
        loops become one cooperative launch.
        """
        return replace(self, is_persistent=on, is_dynamic=dynamic)

    def band(self, depth: int) -> Schedule:
        """Run tiles in bands this many deep along the second-last parallel axis."""
        return replace(self, band_depth=depth)

    def split(self, /, **parts: int) -> Schedule:
        """Share the sum over each named serial axis among this many blocks."""
        return replace(self, splits=(*self.splits, *parts.items()))

    def stream_k(self, on: bool = True) -> Schedule:
        """Share all tiles' steps of a sum, such as a loop over `dot`, evenly among the blocks."""
        return replace(self, is_stream_k=on)

    def __repr__(self) -> str:
        calls, choices = ["Schedule()"], self._choices()
        if choices.pop("dynamic", None):
            choices["persistent"] = {"dynamic": True}
        for verb, choice in choices.items():
            if isinstance(choice, dict):
                choice = ", ".join(f"{axis}={size}" for axis, size in choice.items())
            calls.append(f"{verb}({'' if choice is True else choice})")
        return ".".join(calls)

    def to_json(self) -> str:
        """One line of JSON with a key for each verb. Equal schedules give the same text."""
        return json.dumps({"version": FORMAT_VERSION, **self._choices()})

    @staticmethod
    def from_json(text: str) -> Schedule:
        """The schedule that `to_json` wrote. The text may have up to 65,536 characters."""
        fields: dict[str, Any] = {}
        for verb, choice in _read_choices(text).items():
            if verb not in _FIELD_OF_VERB:
                raise ScheduleError(
                    f"a schedule has no key {reprlib.repr(verb)}",
                    hint=f"the keys are version, {', '.join(_FIELD_OF_VERB)}",
                )
            if verb in ("tile", "cluster", "split"):
                if not isinstance(choice, dict):
                    raise ScheduleError(
                        f"{verb} must map axes to sizes, not be {reprlib.repr(choice)}",
                        hint=f'write it as "{verb}": {{"m": 2}}',
                    )
                choice = tuple(choice.items())
            fields[_FIELD_OF_VERB[verb]] = choice
        return Schedule(**fields)

    def _choices(self) -> dict[str, object]:
        """What was chosen, by verb."""
        values = {verb: getattr(self, field) for verb, field in _FIELD_OF_VERB.items()}
        return {
            verb: dict(value) if isinstance(value, tuple) else value
            for verb, value in values.items()
            if value not in (None, ())
        }


def _count(what: str, value: Any, most: int | None = None) -> int:
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if is_integer and 1 <= value <= (most or MAX_COUNT):
        return operator.index(value)
    wanted = "a positive integer" if most is None else f"an integer from 1 to {most}"
    if is_integer and value > MAX_COUNT and most is None:
        wanted = f"at most {MAX_COUNT:,}"
    raise ScheduleError(f"{what} must be {wanted}, not {reprlib.repr(value)}")


def _optional_count(what: str, value: object, most: int | None = None) -> int | None:
    return None if value is None else _count(what, value, most)


def _axis_sizes(verb: str, pairs: Iterable[tuple[str, object]]) -> AxisSizes:
    """Sorted by axis. Of two sizes for one axis, the later stands."""
    sizes = {}
    for axis, size in pairs:
        if not (isinstance(axis, str) and axis.isidentifier()):
            raise ScheduleError(
                f"{verb} names {reprlib.repr(axis)}, which cannot be an axis",
                hint="use the name of the axis's variable in the kernel",
            )
        sizes[axis] = _count(f"{axis} in {verb}", size)
    return tuple(sorted(sizes.items()))


def _read_choices(text: str) -> dict[str, object]:
    if len(text) > MAX_JSON_CHARACTERS:
        raise ScheduleError(
            f"the schedule has {len(text):,} characters, and the limit is {MAX_JSON_CHARACTERS:,}"
        )
    try:
        document = json.loads(text)
    except RecursionError:
        raise ScheduleError("the schedule nests too deeply: it has only two levels") from None
    except ValueError as error:
        raise ScheduleError(f"the schedule is not JSON: {error}") from None
    example = f'a schedule reads {{"version": {FORMAT_VERSION}, "tile": {{"m": 128}}, "warps": 4}}'
    if not isinstance(document, dict) or "version" not in document:
        raise ScheduleError("the schedule must be a JSON object with a version", hint=example)
    version = document.pop("version")
    if type(version) is not int or version != FORMAT_VERSION:
        raise ScheduleError(
            f"the schedule has version {reprlib.repr(version)}, "
            f"and this Warploom reads version {FORMAT_VERSION}"
        )
    return document
