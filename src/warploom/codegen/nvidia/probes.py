"""The special registers that tell when and where a thread runs."""

from __future__ import annotations

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.nvidia.inline import Inline
from warploom.codegen.nvidia.threads import local_address
from warploom.ir.ops.probes import Cycles, GlobalTime, MbarrierTest, MultiprocessorId

RULES = Rules()


@RULES.of(GlobalTime)
def _global_time(emitter: Emitter, op: GlobalTime) -> None:
    emitter.define(op.result, Inline(emitter.code, ["i64"]).emit("mov.u64 $0, %globaltimer;"))


@RULES.of(Cycles)
def _cycles(emitter: Emitter, op: Cycles) -> None:
    """With only the low half in use, ptxas reads it by `S2UR`, which is far slower than `CS2R`."""
    halves = ".reg .b64 $$t; .reg .b32 $$a, $$b; mov.u64 $$t, %clock64; mov.b64 {$$a, $$b}, $$t;"
    ptx = Inline(emitter.code, ["i32"])
    emitter.define(op.result, ptx.emit(f"{{ {halves} add.u32 $0, $$a, $$b; }}"))


@RULES.of(MbarrierTest)
def _mbarrier_test(emitter: Emitter, op: MbarrierTest) -> None:
    ptx = Inline(emitter.code, ["i1"])
    operands = f"{ptx.at(local_address(emitter, op.address))}, {ptx.use(emitter.scalar(op.parity))}"
    emitter.define(
        op.result, ptx.emit(f"mbarrier.test_wait.parity.shared::cta.b64 $0, {operands};")
    )


@RULES.of(MultiprocessorId)
def _multiprocessor_id(emitter: Emitter, op: MultiprocessorId) -> None:
    emitter.define(op.result, Inline(emitter.code, ["i32"]).emit("mov.u32 $0, %smid;"))
