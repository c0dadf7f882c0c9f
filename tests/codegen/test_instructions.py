"""Every op becomes the PTX instruction that it names, and ptxas takes it for every chip."""

import re

import pytest

from warploom.codegen import amd, build, nvidia
from warploom.ir import ops
from warploom.ir.arithmetic import FUNCTIONS
from warploom.ir.core import OPS
from warploom.ir.dtypes import DTYPES, FP8_LARGEST
from warploom.ir.ops.probes import Mark, Track
from warploom.targets import TARGETS

CHIPS = [TARGETS[f"sm_{name}"] for name in (75, 80, 86, 89, 90, "90a", 100, 110, 120)]
HOPPER = TARGETS["sm_90a"]
TENSORS = ", ".join(f"%{d.short}: tensor({d.short}, [?], [1], align=16)" for d in DTYPES.values())
FLOAT_PRIMITIVES = "add sub mul neg abs fma div fastdiv max min lt le eq ne floor round sqrt rsqrt"


def on(chips):
    return pytest.mark.parametrize("chip", list(chips), ids=lambda chip: chip.name)


def missing(instructions, ptx):
    return [instruction for instruction in instructions if instruction not in ptx]


def test_every_op_of_a_kernel_has_a_rule():
    on_host = {ops.Size, ops.Stride, ops.TensorMap, ops.Temporary, ops.SameSize, ops.Launch}
    on_host |= {ops.Report, ops.Message}
    in_kernel = {kind for kind in OPS.values() if kind.level != "tiles"} - on_host - {Mark, Track}
    assert in_kernel == set(nvidia.BACKEND.rules) | set(amd.BACKEND.rules)


@on(CHIPS)
def test_floats_and_casts(kernel, chip):
    lines = []
    for short in ("f32", "f64"):
        lines.append(f"%x{short} = load_global(%{short}, %index) : {short}")
        lines.append(f"%y{short} = shuffle(xor, %x{short}, %block) : {short}")
        for name in FLOAT_PRIMITIVES.split() + ["exp2"] * (short == "f32"):
            operands = [f"%x{short}", f"%y{short}", f"%y{short}"][: FUNCTIONS[name].arity]
            result = "bool" if FUNCTIONS[name].gives == "bool" else short
            lines.append(f"%{name}{short} = {name}({', '.join(operands)}) : {result}")
            lines.append(f"store_global(%{result}, %index, %{name}{short})\nbarrier()")
    lines.append("%three = iota() : i64[i:3]\n%four = iota() : i64[i:4]")
    for source in (dtype.short for dtype in DTYPES.values()):
        lines.append(f"%odd{source} = load_global(%{source}, %three) : {source}[i:3]")
        lines.append(f"%even{source} = load_global(%{source}, %four) : {source}[i:4]")
        for result in (x.short for x in DTYPES.values() if not x.is_narrow or x in FP8_LARGEST):
            for kind, offset, count in (("odd", "three", 3), ("even", "four", 4)):
                value = f"%{kind}{source}to{result}"
                lines.append(f"{value} = cast(%{kind}{source}) : {result}[i:{count}]")
                lines.append(f"store_global(%{result}, %{offset}, {value})")
        lines.append("barrier()")
    ptx = build(kernel("\n".join(lines), TENSORS), chip).assembly
    expected = ["div.rn.f32", "div.full.f32", "div.rn.f64", "sqrt.rn.f32", "cvt.rni.f32.f32"]
    expected += ["rsqrt.approx.f32", "ex2.approx.ftz.f32", "fma.rn.f64", "cvt.rn.f16.f64"]
    if chip.name != "sm_75":
        expected += ["max.NaN.f32", "min.NaN.f32", "cvt.rn.bf16x2.f32", "cvt.rn.f16x2.f32"]
    assert not missing(expected, ptx)


@on(CHIPS)
def test_accesses_of_every_width_have_no_branches(kernel, chip):
    lines = ["%mask = lt(%thread, %blocks) : bool"]
    for dtype in DTYPES.values():
        for width in (w for w in (1, 2, 4, 8, 16) if w * dtype.bytes <= 16):
            short, name = dtype.short, f"{dtype.short}x{width}"
            vector, tile = f"vector=[i, {width}]", f"{short}[i:{width}]"
            masked = f"mask=%mask, {vector}"
            lines.append(f"""
                %a{name} = load_global(%{short}, %index, {vector}, constant=true) : {tile}
                %b{name} = load_global(%{short}, %index, {masked}, fill=%a{name}) : {tile}
                store_shared(%thread, %b{name}, {masked})
                %c{name} = load_shared(%shared, {vector}) : {tile}
                %d{name} = shuffle(up, %c{name}, %block) : {tile}
                store_global(%{short}, %index, %d{name}, {masked})
                %e{name} = load_global(%{short}, %index, {masked}) : {tile}
                store_shared(%thread, %e{name}, {vector})
                store_global(%{short}, %grid, %e{name}, {vector})""")
    ptx = build(kernel("\n".join(lines), TENSORS), chip).assembly
    assert not missing(["ld.global.nc.v4.b32", "ld.shared.v4.b32", "st.global.v2.b64"], ptx)
    assert re.search(r"@%p\d+ ld\.global\.v4\.b32", ptx)
    assert re.search(r"@%p\d+ st\.shared\.b8", ptx)
    assert not re.search(r"\bbra\b", ptx)


@on(CHIPS)
def test_atomics(kernel, chip):
    lines = ["%mask = lt(%thread, %blocks) : bool"]
    for dtype in (dtype for dtype in DTYPES.values() if not dtype.is_narrow):
        short = dtype.short
        lines.append(f"%x{short} = load_global(%{short}, %index) : {short}")
        functions = ["add", "min", "max", "exchange", "cas", "load", "store"]
        for function in functions + ["and", "or"] * (not dtype.is_float):
            call = f"atomic_global(%{short}, %index, {function}"
            call += f", value=%x{short}" * (function != "load")
            call += f", expected=%x{short}" * (function == "cas")
            lines.append(f"%unused{short}{function} = {call}) : {short}")
            lines.append(f"%old{short}{function} = {call}, mask=%mask, order=acq_rel) : {short}")
            lines.append(f"store_shared(%shared, %old{short}{function})")
    ptx = build(kernel("\n".join(lines), TENSORS), chip).assembly
    expected = ["red.relaxed.gpu.global.add.f32", "atom.acq_rel.gpu.global.add.noftz.f16"]
    expected += [
        "ld.acquire.gpu.global.b64",
        "st.release.gpu.global.b8",
        "ld.relaxed.gpu.global.b16",
    ]
    expected += ["global.min.s32", "global.max.u64", "global.exch.b32", "global.cas.b16"]
    assert not missing(expected, ptx)


@on(CHIPS)
def test_mma_and_ldmatrix(kernel, chip):
    lines, expected = [], ["ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"]
    for mma in (instruction for instruction in chip.matrix if instruction.family == "mma"):
        short, total = mma.dtype.short, "f32" if mma.dtype.is_float else "i32"
        total, load = (short, "load_shared") if short == "f64" else (total, "ldmatrix")
        lines.append(f"""
            %a{short} = {load}(%thread) : {short}[i:{mma.m * mma.k // 32}]
            %b{short} = {load}(%shared) : {short}[i:{mma.n * mma.k // 32}]
            %c{short} = load_shared(%shared, vector=[i, 2]) : {total}[i:{mma.m // 4}]
            %d{short} = mma({mma.k}, %a{short}, %b{short}, %c{short}) : {total}[i:{mma.m // 4}]
            store_shared(%thread, %d{short}, vector=[i, 2])""")
        expected.append(f"mma.sync.aligned.m{mma.m}n8k{mma.k}.row.col")
    lines.append("%t = ldmatrix(%thread, transpose=true) : f16[i:8]")
    if chip.stmatrix:
        lines.append("stmatrix(%thread, %t)")
        expected.append("stmatrix.sync.aligned.m8n8.x4.shared.b16")
    assert not missing(expected, build(kernel("\n".join(lines)), chip).assembly)


@on(CHIPS)
def test_barriers_and_election(kernel, chip):
    body = """
        %first = elect() : bool
        store_shared(%shared, %thread, mask=%first)
        barrier()
        barrier(scope=warp)
        barrier(number=%block, threads=64)
        %two = constant(2) : i32
        barrier(number=%two, part=arrive)
        %x = shuffle(index, %index, %two) : i64
        store_shared(%shared, %x)"""
    ptx = build(kernel(body), chip).assembly
    assert not missing(["bar.sync 0;", "bar.warp.sync", "bar.arrive 2, 128;", "shfl.sync.idx"], ptx)
    assert re.search(r"bar\.sync %r\d+, 64;", ptx)


@on(chip for chip in CHIPS if chip.async_copy)
def test_cp_async(kernel, chip):
    body = """
        %mask = lt(%thread, %blocks) : bool
        %addresses = iota(pattern=[[2, 1024]]) : i32[i:2]
        %to = add(%thread, %addresses) : i32[i:2]
        cp_async(%to, %f16, %index, 16, mask=%mask)
        cp_async(%shared, %f16, %index, 4)
        commit_group(copy)
        wait_group(copy, 1)"""
    ptx = build(kernel(body, TENSORS), chip).assembly
    assert re.search(r"cp\.async\.cg\.shared\.global \[%r\d+\+1024\], \[%rd\d+\], 16, %r\d+;", ptx)
    assert not missing(["cp.async.ca", "cp.async.commit_group;", "cp.async.wait_group 1;"], ptx)


@on(chip for chip in CHIPS if chip.blocks_per_cluster > 1)
def test_clusters_and_mbarriers(kernel, chip):
    body = """
        %mask = lt(%thread, %blocks) : bool
        mbarrier_init(%shared, 2)
        fence(mbarrier)
        barrier(scope=cluster)
        store_shared(%thread, %index, block=%block)
        mbarrier_arrive(%shared, bytes=512, mask=%mask)
        mbarrier_arrive(%shared, mask=%mask, block=%block)
        mbarrier_arrive(%shared, bytes=16, block=%block)
        mbarrier_wait(%shared, %block)
        mbarrier_wait(%shared, %thread)
        barrier(scope=cluster, part=arrive)"""
    binary = build(kernel(body, launch="cluster=2"), chip)
    expected = [".reqnctapercluster 2, 1, 1", "st.shared::cluster.b64", "fence.mbarrier_init"]
    expected += ["mbarrier.arrive.expect_tx.shared::cta.b64", "mbarrier.arrive.shared::cluster.b64"]
    assert not missing(expected, binary.assembly)
    assert [binary.assembly.count(f"barrier.cluster.{part}") for part in ("arrive", "wait")] == [
        2,
        1,
    ]
    assert binary.kernels[0].cluster == 2


def test_tma(kernel):
    body = """
        prefetch_map(%map)
        tma_load(%map, [%block, %blocks], %shared, %thread)
        tma_load(%map, [%block, %blocks], %shared, %thread, multicast=3)
        fence(proxy)
        tma_store(%map, [%block, %blocks], %shared)
        commit_group(bulk)
        wait_group(bulk, 0)"""
    host = "%map = tensor_map(%x, [1, 0], [64, 64], 128) : tensor_map"
    program = kernel(body, "%x: tensor(f16, [?, ?], [16?, 1], align=16)", host, "cluster=2")
    binary = build(program, HOPPER)
    expected = [".param .align 64 .b8 example_param_0[128]", "prefetch.tensormap"]
    expected += [".multicast::cluster", "2d.global.shared::cta.bulk_group", "wait_group.read 0;"]
    assert not missing(expected, binary.assembly)
    assert binary.kernels[0].stack_bytes == 0, "the map was copied, not passed as a grid constant"
    assert not binary.notices


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_wgmma(kernel, dtype):
    body = f"""
        set_registers(inc, 232)
        %a = ldmatrix(%thread) : {dtype}[i:8]
        %fenced = wgmma_fence([%a]) : {dtype}[i:8]
        %first = wgmma({dtype}, %desc, %desc, transpose_a=true) : f32[i:4]
        %second = wgmma({dtype}, %fenced, %desc, accumulator=%first, transpose_b=true) : f32[i:4]
        commit_group(matrix)
        %c = await([%second]) : f32[i:4]
        store_shared(%thread, %c, vector=[i, 4])"""
    binary = build(kernel(body, "%desc: u64", launch="warps=12, resident=1"), HOPPER)
    opcode = f"wgmma.mma_async.sync.aligned.m64n8k16.f32.{dtype}.{dtype}"
    first, second = (line for line in binary.assembly.splitlines() if opcode in line)
    assert first.endswith(", 0, 1, 1, 1, 0;")
    assert re.search(r"\}, \{.*\}, %rd\d+, 1, 1, 1, 1;", second)
    assert not missing([".minnctapersm 1", "setmaxnreg.inc.sync.aligned.u32 232;"], binary.assembly)
    assert not binary.notices
