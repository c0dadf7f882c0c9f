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
            _patch_buffer(b, load, op.buffer, any(map(is_wgmma, uses[op.buffer])))
            load.patch = load.patch_row = None
            return []
        if isinstance(op, ops.Load) and op.patch and op not in buffered.values():
            plain = b.value(replace(op, patch=None, patch_row=None), op.tile)
            return b.select(*_row(b, op), plain)
        return None

    rewrite(body, rule)


def _patch_buffer(b: Builder, load: ops.Load, buffer: Value, for_wgmma: bool) -> None:
    assert load.patch_row
    rows = load.patched_axis.size if load.patched_axis else 1
    with b.when(b.less(b.cast(load.patch_row, uint64), rows)):
        in_row, row = _row(b, load)
        b.emit(ops.Write(buffer, row, in_row))
        if for_wgmma:
            b.emit(ops.Fence("proxy"))
        b.emit(ops.Barrier())


def _row(b: Builder, load: ops.Load) -> tuple[Value, Value]:
    """The positions of the patched row, and what they hold. It is written whole, in vectors."""
    assert load.patch
    assert load.patch_row
    axis, row = load.patched_axis, b.broadcast(load.patch, load.tile)
    kind = Tile.of(int64, [axis] if axis else [], load.tile.layout)
    position = b.value(ops.Iota(), kind) if axis else b.constant(0)
    return b.equal(position, load.patch_row), b.select(load.mask, row, 0) if load.mask else row
