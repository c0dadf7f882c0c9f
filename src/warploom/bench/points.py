"""What the charts show. They are drawn from these points alone, which `charts_stats.csv` lists."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warploom.bench.cases import CEILINGS, LIBRARY
from warploom.bench.results import Row

CEILING_NAMES = dict(zip(CEILINGS, ("triad", "float32 FMA", "tensor cores"), strict=True))


class Point(NamedTuple):
    chart: str
    panel: str
    series: str
    case: str
    """Empty for a ceiling, which is drawn as a line."""
    x: float | None
    """Operations a byte on the roofline, and the size of a square gemm."""
    rate: float
    low: float
    high: float
    unit: str


def sizes_of(row: Row) -> dict[str, int]:
    return {name: int(size) for name, size in re.findall(r"(\w+)=([0-9]{1,18})\b", row.shape)}


def short_shape(row: Row) -> str:
    """Such as `4x16x4096x128 causal`, where the sizes' names are known."""
    if row.kernel not in LIBRARY or not (sizes := sizes_of(row)):
        return row.shape
    switches = [name for name in ("causal", "transposed_b") if sizes.pop(name, 0)]
    return " ".join(["x".join(map(str, sizes.values())), *switches])


def ceilings_in(rows: Sequence[Row]) -> dict[str, Row]:
    return {row.kernel: row for row in rows if row.kernel in CEILINGS and row.rate}


def ceiling_over(row: Row, ceilings: dict[str, Row]) -> Row | None:
    """The one that bounds a row's rate."""
    if row.unit != "TFLOP/s":
        return ceilings.get("triad") if row.unit == "GB/s" else None
    by_dtype = {"float32": "fma", "float16": "tensor_core", "bfloat16": "tensor_core"}
    return ceilings.get(by_dtype.get(row.dtype, ""))


def _point(chart: str, panel: str, series: str, case: str, x: float | None, row: Row) -> Point:
    assert row.rate and row.median_us and row.low_us and row.high_us
    low, high = (row.rate * row.median_us / time for time in (row.high_us, row.low_us))
    return Point(chart, panel, series, case, x, row.rate, low, high, row.unit)


def points_of(rows: Sequence[Row]) -> list[Point]:
    ceilings, points = ceilings_in(rows), []
    for row in rows:
        if not row.rate or row.clock != "device" or row.kernel in CEILINGS:
            continue
        for point in _appearances(row):
            points.append(point)
            bounds = (
                ceilings.values() if point.chart == "roofline" else [ceiling_over(row, ceilings)]
            )
            points += [
                _point(point.chart, point.panel, CEILING_NAMES[bound.kernel], "", None, bound)
                for bound in bounds
                if bound
            ]
    return sorted(dict.fromkeys(points), key=lambda point: (point.chart, point.panel))


def _appearances(row: Row) -> Iterator[Point]:
    case, sizes = f"{row.kernel} {short_shape(row)} {row.dtype}", sizes_of(row)
    if not row.peer and row.operations and row.bytes and row.median_us:
        in_flops = row._replace(rate=row.operations / row.median_us / 1e6, unit="TFLOP/s")
        yield _point("roofline", "", row.kernel, case, row.operations / row.bytes, in_flops)
    square = len(sizes) == 3 and len(set(sizes.values())) == 1
    if row.unit == "GB/s":
        yield _point("bandwidth", "", row.contender, case, None, row)
    elif row.kernel == "attention":
        yield _point("attention", "", row.contender, case.removeprefix("attention "), None, row)
    elif row.kernel == "gemm" and square and (size := max(sizes.values())).bit_count() == 1:
        yield _point("gemm", row.dtype, row.contender, case, size, row)
    else:
        yield _point("products", "", row.contender, case, None, row)
