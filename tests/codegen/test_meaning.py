"""The emitted LLVM IR computes what `ir.arithmetic` says. It runs on the CPU, as one thread.

The tests run with NVIDIA's rules written as LLVM IR, and with AMD's written as MLIR.
"""

import ctypes
import itertools
import re
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

from warploom.codegen import amd, mlir, nvidia
from warploom.codegen.function import integer
from warploom.codegen.module import write_module
from warploom.ir import arithmetic, ops
from warploom.ir.arithmetic import FUNCTIONS
from warploom.ir.dtypes import (
    BY_SHORT_NAME,
    DTYPES,
    FP8_LARGEST,
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int32,
    uint8,
)
from warploom.ir.parser import parse
from warploom.ir.rewrite import parameters
from warploom.ir.verifier import verify
from warploom.targets import TARGETS

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

FEATURES = llvm.get_host_cpu_features()


def permute(code, a, b, choices):
    halves = [code.convert("bitcast", word, "<4 x i8>") for word in (a, b)]
    chosen = code.vector([code.element(halves[choice // 4], choice % 4) for choice in choices])
    return code.convert("bitcast", chosen, "i32")


ON_THE_CPU = {
    "permute": permute,
    "triple": llvm.get_process_triple(),
    "convention": "",
    "stack_space": 0,
    "attributes": lambda launch, target: {},
    "block_arguments": lambda code: [integer(0), integer(1)],
    "approximations": {},
}
PTX_AS_LLVM = {
    r'call (i\d+) asm sideeffect "ld\.relaxed.*"\((.*)\) convergent': r"load \1, \2",
    r'(%\w+) = call (i\d+) asm .*\.cas\..*"\((i\d+ \S+), (i\d+ \S+), (.*)\) convergent': (
        r"\1.pair = cmpxchg \5, \3, \4 monotonic monotonic\n\1 = extractvalue {\2, i1} \1.pair, 0"
    ),
    r'(%\w+) = call i32 asm .*lop3.b32 \$0, \$1, (\S+), (\S+), 0x6a;.*"\((.*)\) convergent': (
        r"\1.masked = and \4, \2\n\1 = xor i32 \1.masked, \3"
    ),
    **{
        rf'(%\w+) = call i32 asm .*cvt\.rzi\.{kind}(\d+)\.f32.*"\((.*)\) convergent': (
            rf"\1.short = call i\2 @llvm.fpto{kind}i.sat(\3)\n\1 = zext i\2 \1.short to i32"
        )
        for kind in "su"
    },
}
"""The instructions of a compare-and-swap loop, and those that unpack and make short integers."""

EXACT_FLOAT_FUNCTIONS = "add sub mul neg abs div max min lt le eq ne floor round sqrt rsqrt"

pytestmark = pytest.mark.skipif(not FEATURES.get("f16c", True), reason="the CPU has no float16")


def written_directly(program):
    text = write_module(program, TARGETS["sm_80"], replace(nvidia.BACKEND, **ON_THE_CPU))
    for pattern, replacement in PTX_AS_LLVM.items():
        text = re.sub(pattern, replacement, text)
    return text


def written_through_mlir(program):
    pytest.importorskip("mlir", reason="needs the mlir extra")
    target = TARGETS["gfx942"]
    module = mlir.write_module(program, target, replace(amd.BACKEND, **ON_THE_CPU))
    return re.sub(r"amdgpu_kernel|target datalayout.*", "", mlir.convert(module, target)["llvm"])


@pytest.fixture(autouse=True, params=[written_directly, written_through_mlir])
def _route(request, monkeypatch):
    monkeypatch.setattr(run, "write", request.param, raising=False)


def each_dtype(keep):
    return pytest.mark.parametrize("dtype", list(filter(keep, DTYPES.values())), ids=repr)


def run(body, **arrays):
    """Run IR text on one-dimensional arrays, which it knows by their keywords."""
    tensors = (
        f"%{k}: tensor({DTYPES[x.dtype.name].short}, [?], [1], align=16)" for k, x in arrays.items()
    )
    program = parse(f"""warploom-ir 2
        kernel example threads masked
        body(%grid: i64, {", ".join(tensors)}) {{
          launch(%grid)
          body(%block: i32, %blocks: i32) {{
            %origin = constant(0) : i64
            {body}
          }}
        }}
    """)
    verify(program)
    module = llvm.parse_assembly(run.write(program))
    module.verify()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=FEATURES.flatten()
    )
    module.data_layout = str(machine.target_data)
    # The optimiser takes advantage of anything undefined, which would then show.
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    with llvm.create_mcjit_compiler(module, machine) as engine:
        engine.finalize_object()
        (launch,) = program.body.find(ops.Launch)
        addresses = [arrays[value.hint].ctypes.data for value in parameters(launch)]
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(addresses))
        signature(engine.get_function_address("example"))(*addresses)


def each_element(formula, result, *operands):
    """`%y` for each `%a` and `%b` of the operands."""
    arrays = dict(zip(("xa", "xb"), operands, strict=False))
    loads = [
        f"%{k[1]} = load_global(%{k}, %i) : {DTYPES[x.dtype.name].short}" for k, x in arrays.items()
    ]
    out = np.zeros(len(operands[0]), result.numpy)
    lines = [f"%n = constant({len(out)}) : i64", "%one = constant(1) : i64"]
    lines += ["for(%origin, %n, %one, [])", "body(%i: i64) {", *loads, formula]
    run("\n".join([*lines, "store_global(%out, %i, %y)", "}"]), out=out, **arrays)
    return out


def edges(dtype):
    if dtype.kind == "bool":
        return np.array([False, True])
    if dtype.is_float:
        sizes = [0, 1e-40, 0.3, 0.5, 1, 1.5, 2.5, 127.9, 255.5, 65519, 2**31, 2**63, 1e30, np.inf]
        with np.errstate(over="ignore"):
            return np.array([*sizes, *(-float(x) for x in sizes), np.nan]).astype(dtype.numpy)
    low, high = dtype.bounds
    numbers = [0, 1, 2, 3, 7, 8, 100, dtype.bits - 1, dtype.bits, high, high // 2 + 1, low + 1]
    return np.array([arithmetic.exact(s * x, dtype) for x in numbers for s in (1, -1)], dtype.numpy)


def assert_same(result, wanted, what):
    if result.dtype.kind not in "iub":
        result, wanted = result.astype(np.float64), wanted.astype(np.float64)
    np.testing.assert_array_equal(result, wanted, what)


@each_dtype(lambda dtype: dtype not in (float16, bfloat16) and not dtype.is_narrow)
def test_functions_at_the_edges(dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))
    names = [name for name, function in FUNCTIONS.items() if dtype.kind in function.kinds]
    expanded = "philox", "uniform", "normal"  # A pass writes them in terms of the others.
    names = [name for name in names if name not in ("select", "cast", "bitcast", *expanded)]
    for name in EXACT_FLOAT_FUNCTIONS.split() if dtype.is_float else names:
        arity, result = FUNCTIONS[name].arity, FUNCTIONS[name].result_dtype(dtype)
        formula = f"%y = {name}({', '.join(['%a', '%b'][:arity])}) : {result.short}"
        wanted = arithmetic.apply(name, [a, b][:arity], result)
        assert_same(each_element(formula, result, a, b), wanted, name)


@each_dtype(lambda dtype: dtype.is_integer)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "shl", "shr"])
@pytest.mark.parametrize("_route", [written_directly], indirect=True)
def test_a_constant_operand_changes_nothing(name, dtype):
    """`%a + 5` is held as a base and an offset, which the function may carry along."""
    a, short = edges(dtype), dtype.short
    lines = [f"%five = constant(5) : {short}"]
    numbers = sorted(set(a.tolist()))
    for row, number in enumerate(numbers):
        lines.append(f"%k{row} = constant({number}) : {short}")
    lines += [f"%n = constant({len(a)}) : i64", "%one = constant(1) : i64"]
    lines += [
        "for(%origin, %n, %one, [])",
        "body(%i: i64) {",
        f"%a = load_global(%x, %i) : {short}",
    ]
    lines.append(f"%b = add(%a, %five) : {short}")
    for row in range(len(numbers)):
        lines.append(f"""
            %start{row} = constant({row * len(a)}) : i64
            %at{row} = add(%i, %start{row}) : i64
            %right{row} = {name}(%b, %k{row}) : {short}
            %left{row} = {name}(%k{row}, %b) : {short}
            store_global(%right, %at{row}, %right{row})
            store_global(%left, %at{row}, %left{row})""")
    right, left = np.zeros((2, len(numbers) * len(a)), dtype.numpy)
    run("\n".join([*lines, "}"]), x=a, right=right, left=left)
    b, constants = a + dtype.numpy.type(5), np.array(numbers, dtype.numpy)[:, None]
    assert_same(right, arithmetic.apply(name, [b, constants], dtype).ravel(), "on the right")
    assert_same(left, arithmetic.apply(name, [constants, b], dtype).ravel(), "on the left")


@each_dtype(lambda dtype: True)
def test_casts(dtype):
    a = edges(dtype)
    for result in DTYPES.values():
        if result == bfloat16 or (dtype, result) == (float64, float16):
            continue  # On a CPU these are calls to a library that the JIT lacks.
        if result != dtype and (not result.is_narrow or result in FP8_LARGEST):
            found = each_element(f"%y = cast(%a) : {result.short}", result, a)
            assert_same(found, arithmetic.apply("cast", [a], result), f"to {result}")


@each_dtype(lambda dtype: dtype.is_narrow)
def test_every_narrow_float_widens_exactly(dtype):
    a = np.arange(16 if dtype.short == "e2m1" else 256, dtype=np.uint8).view(dtype.numpy)
    found = each_element("%y = cast(%a) : f32", float32, a)
    assert_same(found, a, "to float32")
    assert_same(
        np.signbit(found[found == found]), np.signbit(a.astype(float)[found == found]), "signs"
    )


@each_dtype(FP8_LARGEST.__contains__)
def test_every_16_bit_float_rounds_to_fp8_alike(dtype):
    for source in float16, bfloat16:
        a = np.arange(2**16, dtype=np.uint16).view(source.numpy)
        found = each_element(f"%y = cast(%a) : {dtype.short}", dtype, a)
        wanted = arithmetic.apply("cast", [a], dtype)
        assert_same(found.view(np.uint8), wanted.view(np.uint8), f"from {source}")


@pytest.mark.parametrize(
    ("short", "steps"),
    [
        ("u8", "shr 4; and 15; f16; sub 8"),
        ("u8", "and 3; i32; sub 2; f16"),
        ("u8", "and 15; sub 8; f16"),
        ("u8", "shr 1; and 127; add 200; f16"),
        ("i8", "shl 4; shr 4; f16; add 3"),
        ("i8", "shl 2; shr 1; f16"),
        ("i8", "shr 3; i32; and 255; f16"),
        ("i8", "f16; sub 2040"),
        ("u8", "shr 4; and 15; e2m1; f16"),
        ("i32", "and 16777215; shr 18; f16"),
        ("i64", "and 1099511627775; shr 29; and 15; f16"),
        ("u8", "shr 4; f32; sub 8"),
        ("i8", "f32; add 65535; add 16777000"),
        ("i8", "shl 4; shr 4; i32; add 1000; f32"),
        ("i16", "f32; sub 3"),
        ("i16", "f16; add 1"),
        ("u8", "i32; shr 1; and 63; sub 70; f32"),
    ],
)
def test_fields_convert_to_what_their_arithmetic_gives(short, steps):
    dtype, random = BY_SHORT_NAME[short], np.random.default_rng(0)
    x = wanted = random.integers(*dtype.bounds, 64, dtype.numpy, endpoint=True)
    width = min(4, 16 // dtype.bytes)
    lines = [f"%at = iota(pattern=[[{64 // width}, {width}]]) : i64[n:{64 // width}]"]
    lines += [f"%v0 = load_global(%x, %at, vector=[n, {width}]) : {short}[n:64]"]
    for place, (name, *number) in enumerate(map(str.split, steps.split(";"))):
        operands = [wanted, *(np.array(int(x), dtype.numpy) for x in number)]
        if number:
            lines.append(
                f"%k{place} = constant({number[0]}{'.0' * dtype.is_float}) : {dtype.short}"
            )
        else:
            dtype, name = BY_SHORT_NAME[name], "bitcast" if name == "e2m1" else "cast"
        call = f"{name}(%v{place}{f', %k{place}' * len(number)})"
        lines.append(f"%v{place + 1} = {call} : {dtype.short}[n:64]")
        wanted = arithmetic.apply(name, operands, dtype)
    y = np.zeros(64, dtype.numpy)
    run("\n".join([*lines, f"store_global(%y, %at, %v{place + 1}, vector=[n, {width}])"]), x=x, y=y)
    assert_same(y, wanted, steps)


@each_dtype(lambda dtype: dtype.bytes <= 4)
def test_a_tile_loaded_along_one_axis_is_stored_along_the_other(dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype.kind == "bool" else 99, 32)
    x, short = x.astype(dtype.numpy), dtype.short
    y, wide = np.zeros_like(x), np.zeros(32, np.float32)
    body = f"""
        %rows = iota(pattern=[[4, 8]]) : i64[m:4]
        %quads = iota(pattern=[[2, 4]]) : i64[n:2]
        %from = add(%rows, %quads) : i64[m:4, n:2]
        %tile = load_global(%x, %from, vector=[n, 4]) : {short}[m:4, n:8]
        %to = iota(pattern=[[8, 4]]) : i64[n:8]
        store_global(%y, %to, %tile, vector=[m, 4])
        %floats = cast(%tile) : f32[m:4, n:8]
        store_global(%wide, %to, %floats, vector=[m, 4])"""
    run(body, x=x, y=y, wide=wide)
    assert_same(y, x.reshape(4, 8).T.ravel(), "as it was")
    assert_same(wide, y.astype(np.float32), "widened")


@pytest.mark.parametrize("trips", [0, 3])
def test_pairs_survive_loops_branches_and_selects(trips):
    x, y = np.arange(8, dtype=np.float32), np.zeros(8, np.float16)
    body = f"""
        %rows = iota(pattern=[[2, 4]]) : i64[m:2]
        %wide = load_global(%x, %rows, vector=[n, 4]) : f32[m:2, n:4]
        %first = cast(%wide) : f16[m:2, n:4]
        %trips = constant({trips}) : i32
        %limit = constant(6.0) : f32
        %last = for(%block, %trips, %blocks, [%first]) : f16[m:2, n:4]
        body(%trip: i32, %tile: f16[m:2, n:4]) {{
          %later = lt(%block, %trip) : bool
          %next = if(%later) : f16[m:2, n:4]
          then {{
            %old = cast(%tile) : f32[m:2, n:4]
            %sum = add(%old, %wide) : f32[m:2, n:4]
            %new = cast(%sum) : f16[m:2, n:4]
            %small = lt(%old, %limit) : bool[m:2, n:4]
            %chosen = select(%small, %new, %tile) : f16[m:2, n:4]
            yield %chosen
          }}
          otherwise {{
            yield %tile
          }}
          yield %next
        }}
        %columns = iota(pattern=[[4, 2]]) : i64[n:4]
        store_global(%y, %columns, %last, vector=[m, 2])"""
    run(body, x=x, y=y)
    wanted = x
    for _ in range(1, trips):
        wanted = np.where(wanted < 6, wanted + x, wanted)
    assert_same(y, wanted.reshape(2, 4).T.ravel(), "")


@pytest.mark.parametrize("dtype", [int8, uint8], ids=repr)
@pytest.mark.parametrize("step", [1, 7, 100])
def test_a_loop_makes_the_trips_of_range_even_if_its_last_step_wraps(dtype, step):
    starts, stops = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))
    formula = f"""
        %step = constant({step}) : {dtype.short}
        %y = for(%a, %b, %step, [%block]) : i32
        body(%counter: {dtype.short}, %trips: i32) {{
          %more = add(%trips, %blocks) : i32
          yield %more
        }}"""
    wanted = [len(range(*ends, step)) for ends in zip(starts.tolist(), stops.tolist(), strict=True)]
    assert each_element(formula, int32, starts, stops).tolist() == wanted


def test_while_and_variables():
    formula = """
        %halvings = variable(%block) : variable
        %left = while([%a]) : i32
        test(%x: i32) {
          %again = lt(%block, %x) : bool
          yield %again
        }
        body(%z: i32) {
          %old = get(%halvings) : i32
          %new = add(%old, %blocks) : i32
          set(%halvings, %new)
          %half = shr(%z, %blocks) : i32
          yield %half
        }
        %count = get(%halvings) : i32
        %y = add(%count, %left) : i32"""
    found = each_element(formula, int32, np.array([-5, 0, 1, 8, 1000], np.int32))
    assert found.tolist() == [-5, 0, 1, 4, 10]


@pytest.mark.parametrize("dtype", [float32, int32], ids=repr)
def test_reduce_scan_and_dot(dtype):
    x, short = np.random.default_rng(1).integers(-9, 9, 21).astype(dtype.numpy), dtype.short
    outputs = {
        name: np.zeros(size, dtype.numpy)
        for name, size in {"r": 3, "s": 21, "d": 9, "t": 1}.items()
    }
    body = f"""
        %flat = iota() : i64[i:21]
        %all = load_global(%x, %flat) : {short}[i:21]
        %a = pick([%all], [[21, 1]]) : {short}[k:7, m:3]
        %b = pick([%all], [[7, 3], [3, -1]], start=2) : {short}[a:3, k:7]
        %top = reduce(max, %a, k) : {short}[m:3]
        %total = reduce(add, %all, i) : {short}
        %sums = scan(%a, k) : {short}[k:7, m:3]
        %once = dot(%a, %b, k) : {short}[a:3, m:3]
        %twice = dot(%a, %b, k, accumulator=%once) : {short}[a:3, m:3]
        %three = iota() : i64[m:3]
        %km = pick([%flat], [[21, 1]]) : i64[k:7, m:3]
        %am = pick([%flat], [[9, 1]]) : i64[a:3, m:3]
        store_global(%r, %three, %top)
        store_global(%t, %origin, %total)
        store_global(%s, %km, %sums)
        store_global(%d, %am, %twice)"""
    run(body, x=x, **outputs)
    a = x.reshape(7, 3)
    wanted = {"r": a.max(0), "s": a.cumsum(0), "d": 2 * a.T[::-1] @ a, "t": a.sum()}
    for name, array in outputs.items():
        assert_same(array, wanted[name].ravel(), name)


SWAPPED = [
    *itertools.product(["float16", "float32", "float64"], ["min", "max"]),
    *itertools.product(["int8", "uint16"], ["add", "min", "max", "and", "or", "exchange"]),
    ("uint8", "cas"),
    ("bool", "add"),
]


@pytest.mark.parametrize(("name", "function"), SWAPPED)
def test_an_atomic_made_of_compare_and_swap_leaves_its_neighbours_alone(name, function):
    dtype = DTYPES[name]
    random, short = np.random.default_rng(2), dtype.short
    memory, values = random.choice(edges(dtype), (2, 16))
    before, olds, mask = memory.copy(), np.ones_like(memory), np.arange(16) % 3 > 0
    expected = np.where(np.arange(16) % 2, before, values)
    compared = ", expected=%e" * (function == "cas")
    body = f"""
        %i = iota() : i64[i:16]
        %v = load_global(%values, %i) : {short}[i:16]
        %e = load_global(%expected, %i) : {short}[i:16]
        %m = load_global(%mask, %i) : bool[i:16]
        %old = atomic_global(%memory, %i, {function}, value=%v, mask=%m{compared}) : {short}[i:16]
        store_global(%olds, %i, %old)"""
    run(body, memory=memory, values=values, expected=expected, mask=mask, olds=olds)
    if function in FUNCTIONS:
        updated = arithmetic.apply(function, [before, values], dtype)
    else:
        updated = np.where((before == expected) | (function == "exchange"), values, before)
    assert_same(memory, np.where(mask, updated, before), "memory")
    assert_same(olds, np.where(mask, before, np.zeros_like(before)), "old values")
