"""Puts a load's forwarded row in its place: in the tile's buffer, or else in its registers.

    %k = load(…, patch=%new, patch_row=%row)        %k = load(…)
    write(%buffer, %k)                         →    write(%buffer, %k)
                                                    if 0 <= %row < 64 {
                                                      write(%buffer, %new, mask=iota == %row) }

The load is then a plain one, which any engine can fetch.
"""

from __future__ import annotations

from dataclasses import replace

from warploom.ir import Block, Builder, Op, Tile, Value, ops
from warploom.ir.dtypes import int64, uint64
from warploom.ir.rewrite import rewrite, users
from warploom.passes.analysis.dots import is_wgmma


def apply_patches(body: Block) -> None:
    patched = [load for load in body.find(ops.Load) if load.patch]
    if not patched:
        return
    uses, buffered = users(body), dict[Op, ops.Load]()
    for load in patched:
        match uses[load.result]:
            case [ops.Write() as write]:
                buffered[write] = load

    def rule(b: Builder, op: Op) -> Value | list[Value] | None:
        if isinstance(op, ops.Write) and (load := buffered.get(op)):
            b.block.ops.append(op)
            for_wgmma = any(isinstance(user, Op) and is_wgmma(user) for user in uses[op.buffer])
            _patch_buffer(b, load, op.buffer, for_wgmma)
            load.patch = load.patch_row = None
            return []
        if isinstance(op, ops.Load) and op.patch and op not in buffered.values():
            plain = b.value(replace(op, patch=None, patch_row=None), op.tile)
            return b.select(_in_row(b, op), op.patch, plain)
        return None

    rewrite(body, rule)


def _patch_buffer(b: Builder, load: ops.Load, buffer: Value, for_wgmma: bool) -> None:
    assert load.patch
    assert load.patch_row
    rows = load.patched_axis.size if load.patched_axis else 1
    with b.when(b.less(b.cast(load.patch_row, uint64), rows)):
        b.emit(ops.Write(buffer, b.broadcast(load.patch, load.tile), _in_row(b, load)))
        if for_wgmma:
            b.emit(ops.Fence("proxy"))
        b.emit(ops.Barrier())


def _in_row(b: Builder, load: ops.Load) -> Value:
    """The positions that take the patch."""
    assert load.patch_row
    axis = load.patched_axis
    kind = Tile.of(int64, [axis] if axis else [], load.tile.layout)
    found = b.equal(b.value(ops.Iota(), kind) if axis else b.constant(0), load.patch_row)
    if load.mask and not set(load.mask.axes) <= set(found.axes):
        found = b.broadcast(found, load.tile)
    return b.apply("and", found, load.mask) if load.mask else found
