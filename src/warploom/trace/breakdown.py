"""Where the time of a trace in detail went: by role, loop and wait, as numbers and as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from warploom.errors import ArgumentError
from warploom.trace.records import Detail, KernelRun, Site, Trace

_LEAST_SHOWN = 0.002
"""A smaller share of its role's time gets no line of text."""
_Path = tuple[Site, ...]


class Share(NamedTuple):
    """What a site took of each recorded block, within the sites above it. Times are seconds."""

    site: Site
    depth: int
    mean: float
    least: float
    most: float
    waiting: float
    """How much of the mean was spent in waits."""
    spans: float
    """How often a block came there."""


class Breakdown(NamedTuple):
    """All launches of one kernel. Each role's share is followed by those within it."""

    name: str
    launches: int
    blocks: int
    recorded: int
    """The blocks that were recorded in detail."""
    cut_short: int
    """Those of them that ran out of room, and so dropped records."""
    shares: tuple[Share, ...]

    def as_json(self) -> dict[str, object]:
        rows = [
            x.site._asdict() | dict(zip(x._fields[1:], x[1:], strict=True)) for x in self.shares
        ]
        return self._asdict() | {"shares": rows}

    def __str__(self) -> str:
        sample = f"a sample of {self.recorded:,} of " * (self.recorded < self.blocks)
        launches = f" in {self.launches:,} launches" * (self.launches > 1)
        lines = [f"{self.name}: us in a block, over {sample}{self.blocks:,} blocks{launches}"]
        lines.append(f"{'mean':>9}{'least':>9}{'most':>9}{'share':>7}{'waits':>7}{'spans':>8}")
        role = self.shares[0] if self.shares else None
        for x in self.shares:
            role = x if x.depth == 0 or not role else role
            if (part := x.mean / (role.mean or 1)) >= _LEAST_SHOWN or x.site.kind == "dropped":
                times = "".join(f"{time * 1e6:9.2f}" for time in (x.mean, x.least, x.most))
                waits = "" if x.site.is_wait else f"{x.waiting / (x.mean or 1):.0%}"
                label = "  " * x.depth + site_label(x.site, role.site.file)
                lines.append(f"{times}{part:7.1%}{waits:>7}{x.spans:8.1f}  {label}")
        if self.cut_short:
            lines.append(
                f"DROPPED: {self.cut_short:,} of {self.recorded:,} blocks ran out of room for "
                "records, and lack their last spans; trace a smaller problem"
            )
        return "\n".join(lines)


def site_label(site: Site, file: str) -> str:
    """A site in words. Its file is named unless it is `file`."""
    text = f"waits for {site.what}" if site.is_wait else site.what
    if site.kind == "role" or not site.line:
        return text
    return f"{'line ' if site.file == file else PurePath(site.file).name + ':'}{site.line}: {text}"


def break_down(trace: Trace) -> list[Breakdown]:
    """A breakdown of each kernel that was recorded in detail."""
    by_name = defaultdict[str, list[KernelRun]](list)
    for kernel in trace.kernels:
        if kernel.detail:
            by_name[kernel.name].append(kernel)
    return [_breakdown(name, launches) for name, launches in by_name.items()]


def describe(trace: Trace, block: int | None = None, launch: int = 0) -> str:
    """A trace in detail as text: where its time went, or else the spans of a launch's `block`."""
    if not any(kernel.detail for kernel in trace.kernels):
        raise ArgumentError(f"the trace of {trace.title} has no detail", hint="use detail=True")
    if block is not None:
        return "\n".join(_spans_of(trace, launch, block))
    return "\n".join([*map(str, break_down(trace)), overhead_of(trace)])


def overhead_of(trace: Trace) -> str:
    if trace.overhead is None:
        return "the cost of recording was not measured"
    return f"recording changed the call's time by {trace.overhead:+.1%}"


def _breakdown(name: str, launches: list[KernelRun]) -> Breakdown:
    totals = defaultdict[_Path, defaultdict[tuple[int, int], float]](lambda: defaultdict(float))
    counts, order = defaultdict[_Path, int](int), dict[_Path, int]()
    for number, kernel in enumerate(launches):
        assert kernel.detail
        sites, path = kernel.detail.sites, _Path()
        for block, site, depth, start, end in kernel.detail.spans.tolist():
            path = (*path[:depth], sites[site])
            totals[path][number, block] += end - start
            counts[path] += 1
            # Sites are in the program's order. Set-up, which no line asks for, comes first.
            order[path] = site if sites[site].line or not sites[site].is_wait else -1
    recorded = len({block for path in totals if len(path) == 1 for block in totals[path]})
    waited, shares = defaultdict[_Path, float](float), []
    for path in (path for path in totals if path[-1].is_wait):
        for length in range(len(path)):
            waited[path[: length + 1]] += sum(totals[path].values())
    for path in sorted(totals, key=lambda path: [order[path[: n + 1]] for n in range(len(path))]):
        each = np.zeros(max(recorded, len(totals[path])))
        each[: len(totals[path])] = list(totals[path].values())
        figures = each.mean(), each.min(), each.max(), waited[path] / len(each)
        mean, least, most, waiting = map(float, figures)
        spans = counts[path] / len(each)
        shares.append(Share(path[-1], len(path) - 1, mean, least, most, waiting, spans))
    cut = {block for path in totals if path[-1].kind == "dropped" for block in totals[path]}
    blocks = sum(kernel.blocks for kernel in launches)
    return Breakdown(name, len(launches), blocks, recorded, len(cut), tuple(shares))


def _spans_of(trace: Trace, launch: int, block: int) -> Iterator[str]:
    if not 0 <= launch < len(trace.kernels):
        raise ArgumentError(f"there is no launch {launch}: the trace has {len(trace.kernels)}")
    kernel = trace.kernels[launch]
    detail = kernel.detail or Detail.empty()
    if not len(spans := detail.spans[detail.spans["block"] == block]):
        near = sorted(detail.blocks, key=lambda other: abs(other - block))
        hint = f"the nearest that has is {near[0]}" if near else ""
        raise ArgumentError(f"block {block} of {kernel.name} has no detail", hint=hint)
    yield f"{kernel.name}, block {block} on SM {kernel.sms[block]}: start and length in us"
    file = ""
    for _, number, depth, start, end in spans.tolist():
        site = detail.sites[number]
        file = file if depth else site.file
        when = "in all" if site.kind == "sum" else f"{start * 1e6:.2f}"
        yield f"{when:>10}{(end - start) * 1e6:9.2f}  {'  ' * depth}{site_label(site, file)}"
