"""Tells the user which loads of a kernel with dots do not come by TMA, and why."""

from __future__ import annotations

from collections.abc import Mapping

from warploom.ir import ops
from warploom.passes.analysis.dots import is_wgmma
from warploom.passes.analysis.value_ranges import ValueRanges
from warploom.passes.context import Context
from warploom.passes.pipeline.engines import Engines
from warploom.passes.pipeline.groups import Plan


def remark_on_loads(
    launch: ops.Launch,
    plan: Plan,
    unstaged: Mapping[ops.Load, str],
    ranges: ValueRanges,
    context: Context,
) -> None:
    """`unstaged` says why some loads into registers were not sent through shared memory.

    Of the others, only a matrix that goes to shared memory or stands beside a dot is a candidate.
    """
    if not (context.on_remark and context.target.chip_has_tma and launch.body.find(ops.Dot)):
        return
    engines = Engines(launch, ranges, context.target)
    by_tma = {load for group in plan.groups if group.engine == "tma" for load in group.loads}
    by_tma -= {
        load for group in plan.groups for load in group.gathered.keys() - group.windows.keys()
    }
    for load in launch.body.find(ops.Load):
        block, _ = engines.places[load]
        candidate = engines.write_of(load) or any(isinstance(op, ops.Dot) for op in block.ops)
        if load in unstaged or (candidate and len(load.tile.axes) > 1 and load not in by_tma):
            reason = unstaged.get(load) or engines.why_not_tma(load)
            text = f"not TMA, as {reason or 'the kernel has too many loads for a pipeline each'}"
            context.remark(load.location, "load", f"{load.tensor.hint}: {text}")
            if candidate and any(map(is_wgmma, block.ops)) and engines.choose(load) == "copy":
                text = f"not copied by loading warps, as {engines.why_not_rows(load)}"
                context.remark(load.location, "load", f"{load.tensor.hint}: {text}")
