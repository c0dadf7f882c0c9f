"""AMD's rules for the ops that the library's kernels do not all use."""

import ctypes
import itertools
import re
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

from warploom.codegen import amd, build
from warploom.codegen.function import integer
from warploom.codegen.module import write_module
from warploom.errors import IRError
from warploom.targets import TARGETS

each_chip = pytest.mark.parametrize(
    "chip", [TARGETS["gfx1101"], TARGETS["gfx942"]], ids=lambda x: x.name
)

LANES_AS_LLVM = """
    @thread = global i32 0
    define i32 @tid() { %t = load i32, ptr @thread  ret i32 %t }
    define i32 @bpermute(i32 %address, i32 %value) { %lane = lshr i32 %address, 2  ret i32 %lane }
    define i32 @swizzle(i32 %value, i32 %pattern) {
      %t = load i32, ptr @thread
      %keep = or i32 %pattern, 32
      %kept = and i32 %t, %keep
      %or = lshr i32 %pattern, 5
      %or5 = and i32 %or, 31
      %set = or i32 %kept, %or5
      %flip = lshr i32 %pattern, 10
      %other = xor i32 %set, %flip
      %lane = and i32 %other, LAST
      ret i32 %lane
    }"""
"""Stand-ins for the intrinsics, which give the number of the lane that they would read."""


@each_chip
@pytest.mark.parametrize("mode", ["index", "xor", "up"])
def test_a_shuffle_reads_the_lane_that_the_ir_names(kernel, chip, mode):
    operands, lines = np.array([0, 1, 5, 16, 31, chip.lanes // 2, chip.lanes - 1]), []
    for n, operand in enumerate(operands):
        lines.append(f"""
            %by{n} = constant({operand}) : i32
            %at{n} = constant({n}) : i64
            %got{n} = shuffle({mode}, %thread, %by{n}) : i32
            store_global(%out, %at{n}, %got{n})""")
    program = kernel("".join(lines), "%out: tensor(i32, [?], [1], align=16)")
    backend = replace(
        amd.BACKEND,
        triple=llvm.get_process_triple(),
        convention="",
        block_arguments=lambda code: [integer(0)] * 2,
    )
    text = write_module(program, chip, backend).replace("llvm.amdgcn.workitem.id.x", "tid")
    text = re.sub(r"llvm\.amdgcn\.ds\.|.*ptrtoint.*", "", text)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly(text + LANES_AS_LLVM.replace("LAST", str(chip.lanes - 1)))
    machine = llvm.Target.from_default_triple().create_target_machine()
    with llvm.create_mcjit_compiler(module, machine) as engine:
        engine.finalize_object()
        thread = ctypes.c_int.from_address(engine.get_global_value_address("thread"))
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("example"))
        for own in range(chip.lanes):
            thread.value, out = 3 * chip.lanes + own, np.zeros(len(operands), np.int32)
            run(out.ctypes.data)
            below = np.where(own >= operands, own - operands, own)
            wanted = {"index": operands, "xor": own ^ operands, "up": below}[mode]
            np.testing.assert_array_equal(out, wanted)


@each_chip
@pytest.mark.parametrize("via", ["llvm", "mlir"])
def test_every_atomic_compiles(kernel, chip, via):
    if via == "mlir":
        pytest.importorskip("mlir", reason="needs the mlir extra")
    dtypes = ["bool", "u8", "i32", "u64", "f16", "bf16", "f32", "f64"]
    functions = ["add", "min", "max", "exchange", "cas", "load", "store"]
    orders, lines = itertools.cycle(["relaxed", "acquire", "release", "acq_rel"]), []
    for dtype, function in itertools.product(dtypes, functions):
        operands = f", value=%x{dtype}" * (function != "load") + f", expected=%x{dtype}" * (
            function == "cas"
        )
        lines.append(
            f"%{function}{dtype} = atomic_global(%t{dtype}, %index, {function}{operands}, "
            f"order={next(orders)}) : {dtype}\nstore_global(%t{dtype}, %grid, %{function}{dtype})"
        )
    lines += ["atomic_shared(%shared, add, %xf32)", "atomic_shared(%shared, max, %xi32)"]
    declared = ", ".join(f"%t{x}: tensor({x}, [?], [1], align=16), %x{x}: {x}" for x in dtypes)
    program = kernel("\n".join(lines), declared, launch="warps=4, shared_bytes=4")
    assembly = build(program, chip, via).assembly
    for opcode in ("atomic_add", "atomic_swap", "atomic_cmpswap", "ds_add_f32", "ds_max_i32"):
        assert opcode in assembly


@each_chip
def test_a_barrier_first_waits_for_shared_memory(kernel, chip):
    body = """
        %place = add(%shared, %thread) : i32
        %byte = cast(%thread) : u8
        store_shared(%place, %byte)
        barrier()
        %first = load_shared(%shared) : u8
        store_global(%out, %index, %first)"""
    program = kernel(body, "%out: tensor(u8, [?], [1])", launch="warps=4, shared_bytes=256")
    order = r"ds_(write|store)_b8.*lgkmcnt\(0\).*s_barrier.*ds_(read|load)_u8"
    assert re.search(order, build(program, chip).assembly, re.S)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("barrier(scope=cluster)", "gfx942 has barriers only for a whole warp or a whole block"),
        ("barrier(threads=64)", "gfx942 has barriers only"),
        ("store_shared(%shared, %thread, block=%block)", "cannot write to another's shared"),
        ("%one = elect() : bool", "`elect` cannot appear in a thread-level kernel for gfx942"),
    ],
)
def test_what_the_chip_lacks_is_refused(kernel, body, message):
    with pytest.raises(IRError, match=message):
        build(kernel(body), TARGETS["gfx942"])
