"""How threads meet: shuffles, pauses and barriers."""

from __future__ import annotations

from warploom.codegen.emitter import Emitter, Rules
from warploom.codegen.function import Operand, integer
from warploom.codegen.registers import known
from warploom.codegen.threads import shuffle, thread_number
from warploom.errors import IRError
from warploom.ir import ops

RULES = Rules()

_SWIZZLE_LANES = 32
"""`ds_swizzle` works within this many lanes. Its pattern has 5 bits each to AND, OR and XOR."""
_BARRIERS = {
    "warp": ("wavefront", "amdgcn.wave.barrier"),
    "block": ("workgroup", "amdgcn.s.barrier"),
}


@RULES.of(ops.Shuffle)
def _shuffle(emitter: Emitter, op: ops.Shuffle) -> None:
    code, distance = emitter.code, known(*emitter.flat(op.lane))
    if op.mode == "xor" and distance is not None and 0 <= distance < _SWIZZLE_LANES:
        pattern = integer(distance << 10 | _SWIZZLE_LANES - 1)
        shuffle(emitter, op, lambda x: code.collective("i32", "amdgcn.ds.swizzle", x, pattern))
    else:
        address = code.binary("shl", _other_lane(emitter, op), 2)
        shuffle(emitter, op, lambda x: code.collective("i32", "amdgcn.ds.bpermute", address, x))


def _other_lane(emitter: Emitter, op: ops.Shuffle) -> Operand:
    code, last = emitter.code, emitter.target.lanes - 1
    given = code.binary("and", emitter.scalar(op.lane), last)
    if op.mode == "index":
        return given
    own = code.binary("and", thread_number(emitter), last)
    if op.mode == "xor":
        return code.binary("xor", own, given)
    return code.select(code.binary("icmp ult", own, given), own, code.binary("sub", own, given))


@RULES.of(ops.Pause)
def _pause(emitter: Emitter, op: ops.Pause) -> None:
    emitter.code.collective("void", "amdgcn.s.sleep", integer(1))


@RULES.of(ops.Barrier)
def _barrier(emitter: Emitter, op: ops.Barrier) -> None:
    if op.scope not in _BARRIERS or op.number or op.threads or op.part != "both":
        message = f"{emitter.target.name} has barriers only for a whole warp or a whole block"
        raise IRError(message, op.location)
    # The instruction orders no memory by itself.
    code, (scope, intrinsic) = emitter.code, _BARRIERS[op.scope]
    code.fence(scope, "release")
    code.collective("void", intrinsic)
    code.fence(scope, "acquire")
