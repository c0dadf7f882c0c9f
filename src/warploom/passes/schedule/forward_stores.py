"""Lets a loop with dots walk a tensor without waiting for the row that was just stored in it.

    store(%keys, [%last, e], %new)        for %n {
    for %n {                                %k = load(%keys, [%n + n, e], patch=%new,
      %k = load(%keys, [%n + n, e])   →               patch_row=%last - %n) … }
      … }                                 store(%keys, [%last, e], %new)

This is store-to-load forwarding. The walk's loads can then start before the row is known, and
several blocks can share the walk, since nothing is written before its end.
"""

from __future__ import annotations

from warploom.ir import Block, Builder, Op, Program, ops
from warploom.ir.aliasing import may_overlap
from warploom.ir.rewrite import rewrite
from warploom.passes.analysis.dots import free_axes
from warploom.passes.analysis.loop_info import outer_loops
from warploom.passes.analysis.reductions import stores_before
from warploom.passes.context import Context


def forward_stores(program: Program, context: Context) -> None:
    for loop in outer_loops(program):
        for walk in [op for op in loop.body.ops if isinstance(op, ops.For) and op.axis]:
            if any(all(free_axes(dot)) for dot in walk.body.find(ops.Dot)):
                _forward(loop.body, walk, context)


def _forward(body: Block, walk: ops.For, context: Context) -> None:
    stores, end = stores_before(walk, body), body.ops.index(walk) + 1
    patches: dict[Op, tuple[ops.Store, int]] = {}
    for store in stores:
        passed = Block((), body.ops[body.ops.index(store) + 1 : end]).find(ops.Load)
        readers = [load for load in passed if may_overlap(load.tensor, store.tensor)]
        for load in readers:
            dimension = _crossing(store, load, walk)
            # Loads at other offsets might later be shared, as a stencil's are.
            if dimension is None or load in patches or load.indices != readers[0].indices:
                return
            patches[load] = store, dimension
    if not patches:
        return

    def rule(b: Builder, op: Op) -> None:
        if isinstance(op, ops.Load) and op in patches:
            store, dimension = patches[op]
            op.patch = store.value
            op.patch_row = b.sub(store.indices[dimension].origin, op.indices[dimension].origin)
            text = f"{op.tensor.hint}: the row that line {store.location.line} stores is forwarded"
            context.remark(op.location, "load", text)

    rewrite(walk.body, rule)
    body.ops[:end] = [*(op for op in body.ops[:end] if op not in stores), *stores]


def _crossing(store: ops.Store, load: ops.Load, walk: ops.For) -> int | None:
    """The dimension along which a load walks, if the store is to one whole row of its tiles."""
    if load.tensor is not store.tensor or store.mask or load.mask or load.fill or load.patch:
        return None
    if any(index.origin.axes for index in (*store.indices, *load.indices)):
        return None
    pairs = enumerate(zip(store.indices, load.indices, strict=True))
    match [(d, one.steps, other.steps) for d, (one, other) in pairs if one != other]:
        case [(dimension, (), steps)] if steps == ((walk.axis, 1),):
            return dimension
    return None
