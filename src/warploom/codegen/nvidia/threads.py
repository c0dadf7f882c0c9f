"""How threads meet: shuffles, barriers, fences and mbarriers."""

from __future__ import annotations

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import Operand, integer
from warploom.codegen.memory import Address, shared_address
from warploom.codegen.nvidia.inline import Inline
from warploom.codegen.registers import Register
from warploom.codegen.threads import shuffle
from warploom.ir import Value, ops
from warploom.targets.table import capability

RULES = Rules()

_SHUFFLES = {"index": ("idx", 31), "xor": ("bfly", 31), "up": ("up", 0)}
"""PTX's name for each mode, and the last lane that it may read from."""

_FENCES = {
    "proxy": "fence.proxy.async.shared::cta;",
    "global": "fence.proxy.async.global;",
    "mbarrier": "fence.mbarrier_init.release.cluster;",
}


def local_address(emitter: Emitter, address: Value) -> Address:
    """A scalar address in this block's shared memory."""
    return shared_address(emitter.code, *emitter.flat(address))


def remote_address(emitter: Emitter, address: Register, block: Value) -> Address:
    """The same address in another block of the cluster."""
    ptx = Inline(emitter.code, ["i32"])
    operands = f"{ptx.outputs[0]}, {ptx.use(address)}, {ptx.use(emitter.scalar(block))}"
    (mapped,) = ptx.emit(f"mapa.shared::cluster.u32 {operands};")
    return Address(mapped)


@RULES.of(ops.Elect)
def _elect(emitter: Emitter, op: ops.Elect) -> None:
    code = emitter.code
    if capability(emitter.target.name) >= 90:
        emitter.define(op.result, Inline(code, ["i1"]).emit("elect.sync _|$0, 0xffffffff;"))
    else:
        lane = code.intrinsic("i32", "nvvm.read.ptx.sreg.laneid")
        emitter.define(op.result, [code.binary("icmp eq", lane, 0)])


@RULES.of(ops.Ballot)
def _ballot(emitter: Emitter, op: ops.Ballot) -> None:
    arguments = integer(-1), emitter.scalar(op.mask)
    emitter.define(op.result, [emitter.code.collective("i32", "nvvm.vote.ballot.sync", *arguments)])


@RULES.of(ops.SetRegisters)
def _set_registers(emitter: Emitter, op: ops.SetRegisters) -> None:
    Inline(emitter.code).emit(f"setmaxnreg.{op.change}.sync.aligned.u32 {op.count};")


@RULES.of(ops.GridDependency)
def _grid_dependency(emitter: Emitter, op: ops.GridDependency) -> None:
    Inline(emitter.code).emit(f"griddepcontrol.{op.action};")


@RULES.of(ops.Pause)
def _pause(emitter: Emitter, op: ops.Pause) -> None:
    Inline(emitter.code).emit(f"nanosleep.u32 {op.nanoseconds};")


@RULES.of(ops.Shuffle)
def _shuffle(emitter: Emitter, op: ops.Shuffle) -> None:
    lane, (name, limit) = emitter.scalar(op.lane), _SHUFFLES[op.mode]

    def move(word: Operand) -> Operand:
        arguments = integer(-1), word, lane, integer(limit)
        return emitter.code.collective("i32", f"nvvm.shfl.sync.{name}.i32", *arguments)

    shuffle(emitter, op, move)


@RULES.of(ops.Barrier)
def _barrier(emitter: Emitter, op: ops.Barrier) -> None:
    code = emitter.code
    if op.scope == "warp":
        Inline(code).emit("bar.warp.sync 0xffffffff;")
    elif op.scope == "cluster":
        if op.part != "wait":
            order = "relaxed" if op.relaxed else "release"
            Inline(code).emit(f"barrier.cluster.arrive.{order}.aligned;")
        if op.part != "arrive":
            Inline(code).emit("barrier.cluster.wait.acquire.aligned;")
    else:
        ptx = Inline(code)
        number = ptx.number(*emitter.flat(op.number)) if op.number else "0"
        threads = op.threads or emitter.launch.warps * emitter.target.lanes
        if op.part == "arrive":
            ptx.emit(f"bar.arrive {number}, {threads};")
        else:
            ptx.emit(f"bar.sync {number}, {threads};" if op.threads else f"bar.sync {number};")


@RULES.of(ops.Fence)
def _fence(emitter: Emitter, op: ops.Fence) -> None:
    Inline(emitter.code).emit(_FENCES[op.kind])


@RULES.of(ops.MbarrierInit)
def _mbarrier_init(emitter: Emitter, op: ops.MbarrierInit) -> None:
    ptx = Inline(emitter.code)
    barrier = ptx.at(local_address(emitter, op.address))
    ptx.emit(f"mbarrier.init.shared::cta.b64 {barrier}, {op.count};")


@RULES.of(ops.MbarrierArrive)
def _mbarrier_arrive(emitter: Emitter, op: ops.MbarrierArrive) -> None:
    # A remote arrival keeps the default of .release.cta, since .cluster would cost a fence.
    if op.block:
        space, address = "cluster", remote_address(emitter, emitter.scalar(op.address), op.block)
    else:
        space, address = "cta", local_address(emitter, op.address)
    expect, count = (".expect_tx", f", {op.bytes}") if op.bytes else ("", "")
    ptx = Inline(emitter.code)
    guard = ptx.guard(*emitter.flat(op.mask)) if op.mask else ""
    ptx.emit(f"{guard}mbarrier.arrive{expect}.shared::{space}.b64 _, {ptx.at(address)}{count};")


@RULES.of(ops.MbarrierComplete)
def _mbarrier_complete(emitter: Emitter, op: ops.MbarrierComplete) -> None:
    ptx = Inline(emitter.code)
    barrier, count = ptx.at(local_address(emitter, op.address)), ptx.use(emitter.scalar(op.bytes))
    ptx.emit(f"mbarrier.complete_tx.relaxed.cta.shared::cta.b64 {barrier}, {count};")


@RULES.of(ops.MbarrierWait)
def _mbarrier_wait(emitter: Emitter, op: ops.MbarrierWait) -> None:
    ptx = Inline(emitter.code)
    barrier = ptx.at(local_address(emitter, op.address))
    parity = ptx.use(emitter.scalar(op.parity))
    # The braces scope both names, and the dollar signs keep them apart from any kernel's.
    attempt = f"mbarrier.try_wait.parity.shared::cta.b64 $$done, {barrier}, {parity};"
    ptx.emit(f"{{ .reg .pred $$done; $$retry: {attempt} @!$$done bra $$retry; }}")
