"""The library as AMD code, judged by LLVM's own disassembler, note reader and linker."""

import linecache
import re
import struct

import pytest

import warploom as wl
from warploom import elf
from warploom.codegen import amd, worker
from warploom.codegen.amd.linker import link
from warploom.errors import ToolError
from warploom.ir import Tensor, ops
from warploom.ir.rewrite import parameters
from warploom.kernels.catalog import KERNELS
from warploom.targets.occupancy import occupancy

from ..kernels.checks import ON_EVERY_TARGET
from .tools import MAIN_CHIPS, library_kernel, llvm, metadata

CASES = [(name, chip) for chip in MAIN_CHIPS for name in ON_EVERY_TARGET]
CASES += [(name, chip) for chip in ("gfx1100", "gfx90a") for name in ("gemm", "softmax")]
each_case = pytest.mark.parametrize(("name", "chip"), CASES)


def relocatable(built):
    machine = amd.BACKEND.triple, built.target.name, amd.BACKEND.features(built.target)
    return worker.compile_llvm(built.stages["llvm"], *machine, optimise=True, assemble=True)[1]


@each_case
@pytest.mark.sampled
def test_no_kernel_spills(name, chip):
    assert {launch.stack_bytes for launch in library_kernel(name, chip).launches} == {0}


def test_the_code_object_is_of_version_5_which_all_of_rocm_6_loads():
    assert elf.read(library_kernel("vecadd", "gfx942").binary).abi_version == 3


def test_a_spill_is_reported():
    kernel = KERNELS["gemm"].with_schedule(wl.Schedule().tile(m=64, n=128, k=16).warps(1))
    built = kernel.compile(*[wl.spec((256, 256), wl.float16)] * 3, target="gfx1101")
    assert 0 < built.resources.spill_bytes <= built.resources.stack_bytes


@each_case
def test_the_disassembly_is_the_amdgcn_stage(name, chip, tmp_path):
    built = library_kernel(name, chip)
    (path := tmp_path / "kernel.hsaco").write_bytes(built.binary)
    text = llvm("llvm-objdump", "--disassemble", path)
    assert re.findall(r"<(\w+)>:", text) == [launch.name for launch in built.launches]

    def opcodes(listing):
        found = re.findall(r"^\t([a-z]\w+)", listing, re.M)
        return [opcode for opcode in found if opcode not in ("s_nop", "s_code_end")]

    assert opcodes(text) == opcodes(built.stages["amdgcn"])
    assert opcodes(text).count("s_endpgm") >= len(built.launches)


@each_case
@pytest.mark.sampled
def test_the_metadata_has_the_resources_and_the_launchers_arguments(name, chip, tmp_path):
    built = library_kernel(name, chip)
    launches = built.stages.program("unroll").body.find(ops.Launch)
    notes = metadata(built.binary, tmp_path)
    for kernel, resources, launch in zip(notes, built.launches, launches, strict=True):
        assert kernel["symbol"] == f"{resources.name}.kd"
        assert kernel["max_flat_workgroup_size"] == resources.threads
        assert kernel["wavefront_size"] == resources.lanes == built.target.lanes
        assert kernel["vgpr_count"] == resources.registers
        assert kernel["sgpr_count"] == resources.scalar_registers
        assert kernel["group_segment_fixed_size"] == launch.shared_bytes
        end, places = 0, []
        for value in parameters(launch):
            size = 8 if isinstance(value.type, Tensor) else value.dtype.bytes
            places.append((end + -end % size, size))
            end = sum(places[-1])
        own = [each for each in kernel["args"] if not each["value_kind"].startswith("hidden")]
        assert [(each["offset"], each["size"]) for each in own] == places


@each_case
def test_occupancy_is_llvms(name, chip):
    built = library_kernel(name, chip)
    target, theirs = built.target, re.findall(r"; Occupancy: (\d+)", built.stages["amdgcn"])
    for launch, waves_a_simd in zip(built.launches, map(int, theirs), strict=True):
        demand = launch.threads, launch.registers, launch.shared_bytes
        ours = occupancy(target, *demand, scalar_registers=launch.scalar_registers)
        # LLVM counts the waves of one SIMD, whether or not they make whole blocks.
        assert ours.blocks == waves_a_simd * target.partitions // ours.warps_per_block


@pytest.mark.parametrize("chip", MAIN_CHIPS)
@pytest.mark.parametrize("name", ["vecadd", "scan", "gemm"])
def test_our_linker_gives_what_lld_does(name, chip, tmp_path):
    built = library_kernel(name, chip)
    (source := tmp_path / "kernel.o").write_bytes(relocatable(built))

    def linked(*options):
        llvm("ld.lld", "-shared", *options, source, "-o", tmp_path / "theirs.hsaco")
        return elf.read((tmp_path / "theirs.hsaco").read_bytes())

    ours, theirs = elf.read(built.binary), linked("--hash-style=sysv", "-znorelro", "-znognustack")
    for section in (".note", ".rodata", ".text", ".dynsym", ".dynstr", ".hash", ".dynamic"):
        assert ours.section(section) == theirs.section(section)
    assert ours.segments == theirs.segments
    assert (ours.kind, ours.flags, ours.abi_version) == (
        theirs.kind,
        theirs.flags,
        theirs.abi_version,
    )
    # By default lld adds tables, which moves the code and with it one field of each descriptor.
    assert descriptors(ours) == descriptors(linked())


def descriptors(file):
    """Each kernel's descriptor, with the code that it leads to in place of the distance."""
    data, code = file.section(".rodata"), file.section(".text")
    found = []
    for start in range(0, data.size, 64):
        before, distance, after = struct.unpack_from("<16sq40s", data.data, start)
        found.append((before, after, code.data[data.address + start + distance - code.address :]))
    return found


def test_code_that_needs_another_file_is_not_linked():
    text = "declare void @other()\ndefine amdgpu_kernel void @k() { call void @other() ret void }"
    _, code = worker.compile_llvm(text, amd.BACKEND.triple, "gfx942", "", assemble=True)
    with pytest.raises(ToolError, match="cannot link the code: it refers to other"):
        link(code)


@pytest.mark.parametrize(
    ("chip", "multiply", "load", "write"),
    [
        ("gfx1100", "v_wmma_f32_16x16x16_bf16", "global_load_b128", "ds_store_b128"),
        ("gfx1101", "v_wmma_f32_16x16x16_bf16", "global_load_b128", "ds_store_b128"),
        ("gfx90a", "v_mfma_f32_16x16x16bf16_1k", "global_load_dwordx4", "ds_write_b128"),
        ("gfx942", "v_mfma_f32_16x16x16_bf16", "global_load_dwordx4", "ds_write_b128"),
    ],
)
def test_the_gemms_main_loop_has_matrix_instructions_and_wide_loads(chip, multiply, load, write):
    built = library_kernel("gemm", chip)
    assembly = built.stages["amdgcn"]
    header = re.search(r"^\.L(BB\w+):.*\n(?:\s*;.*\n)*?.*Inner Loop Header", assembly, re.M)[1]
    blocks = re.split(r"\n(?=\.LBB|; %bb)", assembly)
    loop = "".join(x for x in blocks if x.startswith(f".L{header}:") or f"Header={header} " in x)
    assert multiply in loop and write in loop
    assert set(re.findall(r"global_load\w+", loop)) == {load}
    assert not re.search(r"\t(scratch|buffer)_(load|store)", assembly)
    assert "swizzle=" in built.stages["promote-shared"]


def test_the_amdgcn_has_source_lines():
    assembly = library_kernel("gemm", "gfx942").stages["amdgcn"]
    before = assembly[: assembly.index("v_mfma")]
    line = int(re.findall(r"\.loc\s+\d+ (\d+)", before)[-1])
    assert "wl.dot" in linecache.getline(KERNELS["gemm"].function.__code__.co_filename, line)
