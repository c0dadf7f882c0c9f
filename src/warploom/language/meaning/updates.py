"""Makes `t[indices] += v` add every contribution. So do `-=`, `|=` and `&=`.

It stays a load and a store where each element provably has one writer at a time, and becomes an
atomic otherwise. A 16-bit float that may take several contributions collects them in float32.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from warploom.errors import KernelError
from warploom.ir import Block, Builder, Op, Value, constant_of, ops
from warploom.ir.aliasing import may_overlap, same_view
from warploom.ir.dtypes import float32
from warploom.ir.rewrite import rewrite
from warploom.language.meaning.flow import unconverted
from warploom.language.meaning.nest import Nest, Site
from warploom.language.meaning.ownership import undecided
from warploom.language.meaning.temporaries import copy_loop, temporary_like
from warploom.language.promotion import is_half

_ATOMICS: dict[str, ops.AtomicFunction] = {"add": "add", "sub": "add", "or": "or", "and": "and"}


class _Update(NamedTuple):
    function: str
    change: Value
    steps: list[Op]
    """The ops that only serve to combine the old value with the change."""
    shared: bool
    """Several positions or parallel iterations may update one element."""


def add_contributions(nest: Nest, statements: Mapping[ops.Store, ops.Load]) -> bool:
    """`statements` has the store and the load of each. Gives whether it changed the program."""
    updates: dict[Op, _Update] = {}
    wide: dict[Op, Value] = {}
    for region, sites in nest.regions.items():
        owners: dict[Value, bool] = {}
        widened: list[Value] = []
        for site in sites:
            store, tensor = site.op, site.op.tensor
            if not isinstance(store, ops.Store) or store not in statements:
                continue
            if tensor not in owners:
                owners[tensor] = _has_owners(tensor, sites)
            shared = not owners[tensor] or _repeats_within_a_tile(site, sites)
            if not (update := _parsed(store, statements[store], shared)):
                continue
            if (is_half(tensor.dtype) or tensor.dtype.is_narrow) and (
                shared or _repeats_in_a_loop(site)
            ):
                updates[store] = update
                widened += [tensor] * (not any(same_view(tensor, x) for x in widened))
            elif shared:
                updates[store] = update
        for tensor in widened:
            total = _widen(nest, region, tensor)
            wide |= {site.op: total for site in sites if same_view(site.op.tensor, tensor)}
    if updates:
        _rewrite(nest.program.body, updates, wide)
    return bool(updates)


def _has_owners(tensor: Value, sites: list[Site]) -> bool:
    """Whether no two iterations of a parallel loop write one element."""
    writes = [x for x in sites if x.writes and may_overlap(x.op.tensor, tensor)]
    loops = writes[0].loops
    return all(same_view(x.op.tensor, tensor) for x in writes) and not undecided(
        writes, (x for x in loops if x.is_unordered), given=(x for x in loops if x.on_host)
    )


def _repeats_within_a_tile(site: Site, sites: list[Site]) -> bool:
    """Whether two positions may name one element, here or in another write along a serial axis."""
    given = set(site.loops) - set(site.axes)
    others = (x for x in sites if x.writes and x.op.tensor is site.op.tensor)
    return bool(undecided([site], site.axes, given)) or any(
        undecided(
            [site, other], (x for x in site.axes if x.walk == "serial" and x in other.axes), given
        )
        for other in others
        if other.indices != site.indices
    )


def _repeats_in_a_loop(site: Site) -> bool:
    return bool(undecided([site], site.loops, given=(x for x in site.loops if x.on_host)))


def _parsed(store: ops.Store, load: ops.Load, shared: bool) -> _Update | None:
    """The parts of an update, unless no atomic does what it does."""
    stored, after = unconverted(store.value)
    if stored is load.result:
        return _Update("", stored, [load, *after], shared)  # Such as `+= 0`.
    combined = stored.op
    if not isinstance(combined, ops.Apply) or combined.function not in _ATOMICS:
        return None
    old, before = unconverted(combined.arguments[0])
    if old is not load.result:
        return None
    return _Update(
        combined.function, combined.arguments[1], [load, *before, combined, *after], shared
    )


def _widen(nest: Nest, region: Op, tensor: Value) -> Value:
    """A float32 copy of a tensor, which is copied back after a region."""
    program, block, location = nest.program, nest.parent[region], region.location
    total = temporary_like(program, tensor, float32, location)
    for offset, pair in enumerate([(tensor, total), (total, tensor)]):
        place = block.ops.index(region) + offset
        block.ops[place:place] = copy_loop(program, *pair, location)
    return total


def _rewrite(body: Block, updates: dict[Op, _Update], wide: dict[Op, Value]) -> None:
    unused = {op for update in updates.values() for op in update.steps}
    replaced: dict[Value, Value] = {}

    def rule(b: Builder, op: Op) -> tuple[Value, ...] | None:
        if op in unused:
            return op.results
        if not isinstance(op, ops.Load | ops.Store | ops.Atomic):
            return None
        if update := updates.get(op):
            change = replaced.get(update.change, update.change)
            _emit(b, op, wide.get(op, op.tensor), update._replace(change=change))
            return ()
        return _redirected(b, op, wide[op]) if op in wide else None

    rewrite(body, rule, replaced)


def _emit(b: Builder, store: ops.Access, tensor: Value, update: _Update) -> None:
    if not update.function:
        return
    tile, change, dtype = store.tile.astype(tensor.dtype), update.change, tensor.dtype
    number = constant_of(change)
    whole = not change.dtype.is_float or (number is not None and float(number).is_integer())
    if (dtype.kind == "bool" and change.dtype != dtype) or not (dtype.is_float or whole):
        raise KernelError(
            f"several positions may update one element of {tensor.hint or 'this tensor'}, "
            f"which is {dtype}, and contributions of {change.dtype} cannot be added up in it",
            store.location,
            f"convert each with .astype(wl.{dtype}), or use a tensor of {change.dtype}",
        )
    change = b.cast(change, dtype)
    if update.shared:
        change = b.broadcast(b.apply("neg", change) if update.function == "sub" else change, tile)
        b.emit(ops.Atomic(tensor, store.indices, _ATOMICS[update.function], change), tile)
    else:
        old = b.value(ops.Load(tensor, store.indices), tile)
        b.emit(ops.Store(tensor, store.indices, b.apply(update.function, old, change)))


def _redirected(
    b: Builder, op: ops.Load | ops.Store | ops.Atomic, total: Value
) -> tuple[Value, ...]:
    """The same access to a tensor's float32 copy."""
    narrow, kinds = op.tensor.dtype, [x.tile.astype(float32) for x in op.results]
    op.tensor = total
    op.map_operands(lambda x: b.cast(x, float32) if x.dtype == narrow else x)
    return tuple(b.cast(result, narrow) for result in b.emit(op, *kinds))
