"""Makes floats from a few bits each, mostly with no conversion instruction, which is slow.

    two nibbles, anywhere     .... .... .... bbbb .... .... .... aaaa     a multiply or a `prmt`
    as mantissas of 128       0100 0011 0000 bbbb 0100 0011 0000 aaaa     one `lop3`
    less 128 + 8              b - 8               a - 8                   one paired subtraction

A float32 is made likewise, but alone, and its exponent suits the place where the bits already are.
A narrow float's bits go to their places in a float16, and a multiply corrects the exponent's bias.
"""

from __future__ import annotations

from collections.abc import Sequence

from warploom.codegen.casts import bits_of, paired
from warploom.codegen.emitter import Emitter
from warploom.codegen.fields import Field
from warploom.codegen.function import Function, Operand, wrapped
from warploom.codegen.registers import Register, constant, read, unpack
from warploom.ir import DType
from warploom.ir.dtypes import float4_e2m1fn, float8_e5m2, float16, float32

_SHORT_BITS = 16
_AND_THEN_XOR = 0xF0 & 0xCC ^ 0xAA


def are_exact(fields: Sequence[Field], dtype: DType) -> bool:
    """Whether `from_integers` takes a pair of fields, which it then converts exactly."""
    bits, first = dtype.info.nmant, fields[0]
    if len({(x.bits, x.signed, x.offset, bool(x.minus)) for x in fields}) > 1:
        return False
    if (
        any(x.padding for x in fields)
        or first.bits > min(bits, 8)
        or max(map(abs, first.bounds)) > 2 << bits
    ):
        return False
    zeros = [x.minus for x in fields if x.minus]
    return abs(_excess(first, dtype)) <= 2 << bits and (not zeros or are_exact(zeros, dtype))


def _excess(field: Field, dtype: DType) -> int:
    """How much greater than a field's value the float is that has it as its mantissa."""
    return (1 << dtype.info.nmant) + (field.signed << field.bits - 1) - field.offset


def from_integers(emitter: Emitter, fields: Sequence[Field], dtype: DType) -> Operand:
    """Two integers as a word of 16-bit floats."""
    code, first = emitter.code, fields[0]
    unit = bits_of(1 << dtype.info.nmant, dtype) | first.signed << first.bits - 1
    mask = (1 << first.bits) - 1
    bits = _mask_and_flip(emitter, _side_by_side(emitter, fields), _twice(mask), _twice(unit))
    word = paired(code, "sub", dtype, bits, _twice(bits_of(_excess(first, dtype), dtype)))
    if zeros := [x.minus for x in fields if x.minus]:
        word = paired(code, "sub", dtype, word, from_integers(emitter, zeros, dtype))
    for register, field in zip(unpack(word, "i16"), fields, strict=True):
        emitter.fields.note(register, dtype, field)
    return word


def fits_float32(field: Field) -> bool:
    """Whether `to_float32` takes a field, which it then converts exactly."""
    is_short = field.bits <= _SHORT_BITS and abs(field.offset) < 1 << _SHORT_BITS
    return is_short and not field.padding and (not field.minus or fits_float32(field.minus))


def to_float32(emitter: Emitter, field: Field) -> Operand:
    code, places = emitter.code, float32.info.nmant
    shift = field.shift if field.shift + field.bits <= places else field.shift % 8
    word = code.binary("lshr", _word_of(code, field), field.shift - shift)
    unit, half = 1 << places - shift, field.signed << field.bits - 1
    mask, flips = (1 << field.bits) - 1 << shift, bits_of(unit) | half << shift
    x = code.convert("bitcast", _mask_and_flip(emitter, word, mask, flips), "float")
    x = code.binary("fsub", x, read(code, constant(unit + half - field.offset, float32)))
    x = code.binary("fsub", x, to_float32(emitter, field.minus)) if field.minus else x
    emitter.fields.note(x, float32, field)
    return x


def _mask_and_flip(emitter: Emitter, word: Operand, mask: int, flips: int) -> Operand:
    """`word & mask ^ flips`. Left to itself, ptxas takes two instructions."""
    code = emitter.code
    if not emitter.target.runs_ptx:
        return code.binary("xor", code.binary("and", word, mask), flips)
    text = f"lop3.b32 $0, $1, {mask}, {flips}, {_AND_THEN_XOR:#x};"
    return code.assembly(text, "=r,r", [word], ["i32"])[0]


def from_narrow(
    emitter: Emitter, pair: Sequence[Register], source: DType, dtype: DType = float16
) -> Operand:
    """Two of fp8 or fp4 as a word of float16. fp4 can also become bfloat16."""
    code, fields = emitter.code, [emitter.fields.of(register, source) for register in pair]
    if source == float4_e2m1fn:
        return _from_fp4(emitter, pair, fields, dtype)
    fields = [_whole_byte(emitter, *each) for each in zip(pair, fields, strict=True)]
    if source == float8_e5m2:
        return code.binary("and", _gathered(emitter, fields, (0, 0, 1, 1)), _twice(0xFF00))
    if emitter.target.converts_fp8:
        halves = code.intrinsic("<2 x half>", "nvvm.e4m3x2.to.f16x2.rn", _adjacent(emitter, fields))
        return code.convert("bitcast", halves, "i32")
    bits = _side_by_side(emitter, fields)
    size = code.binary("and", bits, _twice(0x7F))
    # All ones is NaN, and its carry completes float16's exponent.
    size = code.binary(
        "or", size, code.binary("and", code.binary("add", size, _twice(1)), _twice(0x80))
    )
    sign = code.binary("shl", code.binary("and", bits, _twice(0x80)), 8)
    scaled = code.binary("or", code.binary("shl", size, 7), sign)
    return paired(code, "mul", float16, scaled, _twice(bits_of(2**8, float16)))


def _from_fp4(
    emitter: Emitter, pair: Sequence[Register], fields: Sequence[Field], dtype: DType
) -> Operand:
    code, shift = emitter.code, dtype.info.nmant - 1
    if not all(x.is_plain and x.bits >= 4 for x in fields):
        fields = [_whole_byte(emitter, *each) for each in zip(pair, fields, strict=True)]
    bits = code.binary("and", _side_by_side(emitter, fields), _twice(15))
    spread = code.binary("or", code.binary("shl", bits, shift), code.binary("shl", bits, 12))
    scaled = code.binary("and", spread, _twice(0x8000 | 7 << shift))
    bias = bits_of(2.0**-dtype.info.minexp, dtype)
    return paired(code, "mul", dtype, scaled, _twice(bias))


def _whole_byte(emitter: Emitter, register: Register, field: Field) -> Field:
    if field.is_plain and field.bits == 8 and field.shift % 8 == 0:
        return field
    return Field(read(emitter.code, register), 0, 8, False)


def _side_by_side(emitter: Emitter, fields: Sequence[Field]) -> Operand:
    """A word with one field at bit 0 and the other at bit 16, among any other bits."""
    code, (low, high) = emitter.code, fields
    apart = high.shift - low.shift
    if low.word == high.word and (apart == 16 or low.word.type == "i8"):
        word = _word_of(code, low)
        word = word if apart == 16 else code.binary("mul", word, 1 + (1 << 16 - apart))
        return code.binary("lshr", word, low.shift)
    return _gathered(emitter, fields, (0, 0, 1, 1))


def _adjacent(emitter: Emitter, fields: Sequence[Field]) -> Operand:
    """Two bytes as 16 bits."""
    code, (low, high) = emitter.code, fields
    if low.word == high.word and high.shift - low.shift == 8 and low.shift % 16 == 0:
        return read(code, unpack(low.word, "i16")[low.shift // 16])
    return code.convert("trunc", _gathered(emitter, fields, (0, 1, 0, 1)), "i16")


def _gathered(emitter: Emitter, fields: Sequence[Field], order: Sequence[int]) -> Operand:
    """A word whose bytes are each the low byte of the field that `order` names."""
    code = emitter.code
    first, second = (code.binary("lshr", _word_of(code, x), x.shift % 8) for x in fields)
    choices = [4 * number + fields[number].shift // 8 for number in order]
    return emitter.backend.permute(code, first, second, choices)


def _word_of(code: Function, field: Field) -> Operand:
    """The 32 bits that hold a field. In a longer word, only the low ones are followed."""
    return code.convert("trunc" if field.word.type == "i64" else "zext", field.word, "i32")


def _twice(bits: int) -> int:
    return wrapped(bits << 16 | bits, "i32")
