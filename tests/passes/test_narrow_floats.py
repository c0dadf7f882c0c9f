"""fp8 and packed weights: conversions, products, and the sums that leave the short accumulator."""

import copy as copying
import re
from itertools import product as each

import numpy as np
import pytest

import warploom as wl
from warploom import emulator
from warploom.ir import arithmetic, ops
from warploom.ir.dtypes import DTYPES, FP8_LARGEST

from .harness import BF16, chosen, normal, wide
from .narrow_floats import (
    E4M3,
    E5M2,
    GROUPS,
    PACKINGS,
    block_scaled_case,
    chained_case,
    copy,
    grouped_case,
    packed_case,
    product,
    product_case,
)

S = wl.Schedule()
NARROW = [dtype for dtype in DTYPES.values() if dtype.is_narrow]
WIDE_TILES = S.tile(m=128, n=256)


def compiled(case, schedule=S, target="sm_90a"):
    return case.kernel.with_schedule(schedule).compile(*case.arguments, target=target)


def emulated(case, schedule=S, target="sm_90a"):
    built = compiled(case, schedule, target)
    case.check(lambda arguments: built.emulate(*arguments))
    return built


def instructions(built):
    return {dot.instruction for dot in built.stages.program("vectorize").body.find(ops.Dot)}


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("sm_90a", "wgmma_e4m3"),
        ("sm_89", "mma_e4m3"),
        ("sm_120", "mma_e4m3"),
        ("sm_80", "mma_f16"),
        ("gfx942", "mfma_f16"),
        ("gfx1100", "wmma_f16"),
    ],
)
def test_each_chip_multiplies_both_kinds_of_fp8_together(target, instruction):
    built = emulated(product_case(70, 48, 304, dtypes=(E4M3, E5M2)), target=target)
    assert instructions(built) == {instruction} and built.binary


@pytest.mark.parametrize("orders", ["CC", "FF", "FC"])
def test_an_operand_that_is_not_contiguous_in_depth_is_transposed(orders):
    assert len(emulated(product_case(80, 48, 160, orders)).launches) == 1


def test_an_operand_that_many_tiles_read_is_transposed_once():
    case = product_case(1024, 48, 40, "CC")
    built = emulated(case)
    assert len(built.launches) == 2 and instructions(built) == {"wgmma_e4m3"}


@pytest.mark.parametrize("schedule", [WIDE_TILES, S.tile(m=256, n=128, k=256).warps(8)])
def test_each_step_of_a_promoted_sum_is_right(schedule):
    product_case(130, 144, 272).check_every_stage(schedule, "sm_90a")


def test_sums_move_to_float32_unless_the_kernel_says_fast():
    a, errors = np.abs(normal(64, 4096, dtype=E4M3)), {}
    for precision in "full", "fast":
        c = np.zeros((64, 16), np.float32)
        arguments = a, a[:16].T, c, precision
        product.with_schedule(S.split(k=1)).compile(*arguments, target="sm_90a").emulate(*arguments)
        errors[precision] = np.abs(c / (wide(a) @ wide(a[:16]).T) - 1).max()
    assert errors["full"] < 2**-10 and 2**-7 < errors["fast"] < 2**-3


@pytest.mark.parametrize(("dtype", "block"), [(E4M3, 128), (E4M3, 256), (np.int8, 128), (BF16, 64)])
def test_block_scales_are_applied_a_piece_at_a_time(dtype, block):
    built = emulated(block_scaled_case(130, 272, 2, dtype, block), WIDE_TILES)
    assert built.stages.program("pipeline").body.find(ops.ScaledDot)
    assert not built.notices and (block > 128 or not built.resources.spill_bytes)


def test_a_result_becomes_an_fp8_operand_by_shuffles():
    built = emulated(chained_case(128, 272), S.tile(m=128, n=128).split(n=1))
    assert built.stages.program("vectorize").body.find(ops.Convert) and not built.notices


@pytest.mark.parametrize(("rows", "launches"), [(128, 1), (1024, 3)])
def test_fp8_keys_and_values_widen_for_bfloat16_queries(rows, launches):
    assert len(emulated(chained_case(rows, 80, BF16, "C"), S.split(n=1)).launches) == launches


def test_a_lone_warps_operands_both_widen_in_their_fragments():
    built = emulated(product_case(16, 64, 96), S.tile(m=16, n=32).warps(4), "sm_80")
    assert all(x.a.axes and x.b.axes for x in built.stages.program("vectorize").body.find(ops.Dot))


@pytest.mark.parametrize("packing", PACKINGS)
def test_packed_weights_need_no_conversion_instruction(packing):
    built = emulated(packed_case(packing, 16, 64, 256), S.split(k=1))
    main, _ = re.split(r"wgmma\.commit|\bmma\.sync", built.stages["ptx"], maxsplit=1)
    assert len(re.findall(r"cvt\.rn\.f32\.[su]", main)) <= 4  # A thread's few zero points.


@pytest.mark.parametrize(("rows", "scales"), [*zip((8, 100) * 2, GROUPS, strict=True)])
def test_the_scales_of_small_groups_need_no_barrier(rows, scales):
    built = emulated(grouped_case(rows, 80, 352, *scales), S.tile(k=128).split(k=1))
    loops = built.stages.program("pipeline").body.find(ops.For)
    steps = [x.body for x in loops if any(isinstance(op, ops.Dot) for op in x.body.ops)]
    assert steps
    assert not any(isinstance(op, ops.Write | ops.Barrier) for x in steps for op in x.ops)


@pytest.mark.parametrize("dtype", FP8_LARGEST, ids=repr)
def test_rounding_to_fp8_goes_to_even_and_saturates(dtype):
    largest, least, step = FP8_LARGEST[dtype], dtype.info.smallest_subnormal, float(dtype.info.eps)
    least = float(least)
    pairs = {
        1 + step / 2: 1,
        1 + 3 * step / 2: 1 + 2 * step,
        least / 2: 0,
        3 * least / 2: 2 * least,
        1e9: largest,
        -np.inf: -largest,
        np.nan: np.nan,
    }
    x, y = np.array([*pairs], np.float32), np.zeros(len(pairs), dtype.numpy)
    emulator.run(chosen(copy, x, y), [x, y])
    np.testing.assert_array_equal(wide(y), [*pairs.values()])


@wl.kernel
def mixed(x: wl.Tensor, half: wl.Tensor, y: wl.Tensor, total: wl.Tensor):
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        row = x[m, n]
        assert (row * half[n]).dtype == half.dtype and (row * 2).dtype == wl.float32
        assert wl.where(n < 3, row, 0).dtype == x.dtype
        y[m, n] = wl.sort(wl.exp(-abs(row)), n)[0] * wl.max(row, n) + wl.isnan(row)
        total[n] += wl.sum(row, m)


def test_arithmetic_widens_fp8_and_a_sum_into_it_rounds_once():
    x, y, total = normal(300, 16, dtype=E5M2), np.zeros((300, 16), np.float32), np.zeros(16, E4M3)
    arguments = x, np.ones(16, BF16), y, total
    mixed.with_schedule(S.tile(m=8)).compile(*arguments, target="sm_90a").emulate(*arguments)
    right = np.sort(np.exp(-abs(wide(x)))) * wide(x).max(1, keepdims=True)
    np.testing.assert_allclose(y, right, 1e-5)
    np.testing.assert_array_equal(wide(total), wide(wide(x).sum(0).astype(E4M3)))


def test_roles_that_trade_registers_have_a_multiprocessor_to_themselves():
    built = compiled(packed_case("low first", 1, 256, 256), S.tile(n=128).warps(8).stages(2))
    assert "setmaxnreg" in built.stages["ptx"] and ".minnctapersm 1" in built.stages["ptx"]


def assert_same_numbers(got, right):
    """Bit for bit, but for NaN's sign and payload."""
    got, right = (np.where(np.isnan(wide(x)), np.nan, wide(x)) for x in (got, right))
    np.testing.assert_array_equal(got.view(np.int64), right.view(np.int64))


@pytest.mark.gpu
@pytest.mark.parametrize("source", [np.int8, np.uint8, np.int16, np.uint16])
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_every_short_integer_becomes_its_nearest_float(source, dtype):
    x = np.arange(2**16).astype(source)
    copy(x, y := np.zeros(x.shape, dtype))
    assert y.tobytes() == x.astype(np.float32).astype(dtype).tobytes()


@pytest.mark.gpu
def test_the_gpu_converts_every_bit_pattern_as_the_emulator_does():
    floats = wl.float16, wl.bfloat16, wl.float32
    for source, dtype in [*each(NARROW, floats), *each((*floats[:2], *NARROW), FP8_LARGEST)]:
        count = 16 if source == wl.float4_e2m1fn else 2**source.bits
        x = np.arange(count, dtype=f"u{source.bytes}").view(source.numpy)
        for part in (x, x[1:]) if source != dtype else ():
            y = np.zeros(len(part), dtype.numpy)
            copy(part, y)
            assert_same_numbers(y, arithmetic.apply("cast", [part], dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["full", "fast"])
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E5M2)], ids=str)
def test_the_emulator_loses_the_same_bits_as_the_gpu(dtypes, precision):
    case = product_case(64, 64, 1024, dtypes=dtypes, precision=precision)
    case.arguments[0][32:] = (wide(case.arguments[0][32:]) ** 3 / 8).astype(dtypes[0])
    built, twin = compiled(case, S.split(k=1)), copying.deepcopy(case.arguments)
    built(*case.arguments)
    built.emulate(*twin)
    np.testing.assert_array_equal(case.arguments[2], twin[2])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda x=x: product_case(300, 528, 1040, x, (E5M2, E4M3))
            for x in ("CC", "CF", "FF", "FC")
        ),
        *(lambda x=x: product_case(2000, 2064, 1031, x) for x in ("CC", "CF", "FC")),
        lambda: product_case(5, 24, 4096, dtypes=(E4M3, E5M2)),
        lambda: block_scaled_case(3000, 2000, 5),
        lambda: block_scaled_case(3000, 2000, 3, np.int8, 256),
        *(
            lambda m=m, x=x: chained_case(m, 1000, x, "C")
            for m, x in each((4, 20000), (E4M3, BF16))
        ),
        *(
            lambda x=x, m=m, dtype=dtype: packed_case(x, m, 1000, 512, dtype)
            for x, (m, dtype) in each(PACKINGS, [(1, BF16), (300, np.float16)])
        ),
        *(lambda m=m, x=x: grouped_case(m, 1008, 864, *x) for m, x in each((3, 300), GROUPS)),
    ],
)
def test_on_the_gpu(make):
    case = make()
    case.check(lambda arguments: case.kernel(*arguments))
