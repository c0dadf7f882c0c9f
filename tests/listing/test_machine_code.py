"""SASS against nvdisasm's own analysis, AMDGCN, and the stages of IR."""

import re
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

from warploom import listing
from warploom.kernels.catalog import KERNELS
from warploom.listing import Options, decoding, sass
from warploom.listing.flow import jumps
from warploom.listing.help import explain
from warploom.listing.model import Control
from warploom.listing.ptxas import assemble
from warploom.listing.sass import read_sass
from warploom.listing.sass_operands import registers_of
from warploom.toolchain import disassemble, find_tool

from ..kernels.checks import ON_EVERY_TARGET


def library_kernel(name: str, target: str, **options):
    kernel = KERNELS[name]
    return kernel.compile(*kernel.make_inputs(np.float16), target=target, **options)


def agreement(cubin: bytes, directory: Path) -> list[bool]:
    (directory / "k.cubin").write_bytes(cubin)
    text = find_tool("nvdisasm").run("-c", "-lrm", "count", directory / "k.cubin").stdout
    theirs = re.findall(r"^ */\*[0-9a-f]{4,}\*/[^;]*;(?: *// \| *(\d+))?", text, re.M)
    result = read_sass(re.sub(r" *// [|+].*", "", text), clean=False)
    ours = [count for count in listing.live_registers(result) if count is not None]
    return [count == int(other) for count, other in zip(ours, theirs, strict=True) if other]


def test_live_registers_agree_with_nvdisasm(tmp_path: Path) -> None:
    cubins = [library_kernel(name, "sm_90a").binary for name in ON_EVERY_TARGET]
    for sample in files("warploom.pad").joinpath("samples").iterdir():
        if sample.name.endswith(".cu"):
            ptx = listing.translate(sample.read_text(), Options()).ptx
            cubins.append(assemble(ptx, Options()).cubin)
    verdicts = [verdict for cubin in cubins for verdict in agreement(cubin, tmp_path)]
    print(f"{sum(verdicts):,} of {len(verdicts):,} instructions agree")
    assert len(verdicts) > 3000
    assert np.mean(verdicts) >= 0.95


@pytest.mark.parametrize(
    ("text", "reads", "writes"),
    [
        ("IMAD.WIDE R2, R4, R5, c[0x0][0x168]", "R4 R5", "R2 R3"),
        ("IADD3 R6, P1, R1, UR4, RZ", "R1 UR4", "R6 P1"),
        ("LDG.E.64 R4, [R2+0x8]", "R2 R3", "R4 R5"),
        ("STG.E.128 desc[UR4][R2.64], R8", "UR4 UR5 R2 R3 R8 R9 R10 R11", ""),
        ("LDGSTS.E.128 [R1], [R2.64], P3", "R1 R2 R3 P3", ""),
        ("SHFL.DOWN PT, R3, R4, 0x10, 0x1f", "R4", "R3"),
        ("DSETP.GT.AND P0, PT, |R2|, 1, P1", "R2 R3 P1", "P0"),
        ("LDTM.16dp128bit.x2 R4, tmem[UR12]", "UR12", "R4 R5 R6 R7"),
        ("STTM.x2 tmem[UR4], R8", "UR4 R8 R9", ""),
        ("UTCHMMA gdesc[UR4], tmem[UR7], idesc[UR9], UP0", "UR4 UR5 UR7 UR9 UP0", ""),
        ("F2F.F32.F64 R0, R2", "R2 R3", "R0"),
        ("HMMA.1688.F16 R0, R2, R4, R6", "R2 R3 R4 R6 R7", "R0 R1"),
    ],
)
def test_operands_span_registers(text: str, reads: str, writes: str) -> None:
    assert tuple(map(" ".join, registers_of(*text.split(" ", 1)))) == (reads, writes)


def test_sass_has_lines_labels_and_control_fields() -> None:
    source = "__global__ void k(float* x, int n) {\n#pragma unroll 1\nwhile (n--)\n x[n] /= 3;\n}"
    ptx = listing.translate(source, Options()).ptx
    result = listing.read("sass", disassemble(assemble(ptx, Options()).cubin, in_full=True))
    lines = result.only("_Z1kPfi").lines
    assert lines[0].text == "k:" and "NOP" not in [line.opcode for line in lines]
    load = next(line for line in lines if line.opcode.startswith("LDG"))
    assert load.source_line("source.cu") == 4 and "ld.global" in ptx.split("\n")[load.ptx_line - 1]
    user = next(line for line in lines[lines.index(load) + 1 :] if load.writes[0] in line.reads)
    assert load.control.write_barrier in user.control.waits_for
    assert {source > target for source, target in jumps(result)} == {True, False}
    assert any("slowpath:" in line.text for line in lines)


def test_control_fields_are_where_the_hardware_has_them() -> None:
    word = (5 << 105 | 1 << 109 | 2 << 110 | 7 << 113 | 0b100001 << 116) >> 64
    assert sass.decode_control(word) == Control(5, False, 2, None, (0, 5))


def test_long_offsets_and_spill_notes_are_read() -> None:
    text = '  /*1a2b0*/  @!P0 STL [R1+0x4], R2  (*"SpillRefill"*);'
    _, line = read_sass(f'.section .text.k,"ax"\n{text}').lines
    assert (line.address, line.reads, line.guard) == (0x1A2B0, ("R1", "R2", "P0"), "!P0")
    assert line.text.endswith("// SpillRefill")


@pytest.mark.parametrize("target", ["gfx942", "gfx1101"])
def test_amdgcn_has_lines_jumps_and_a_peak_near_llvms_count(target: str) -> None:
    built = library_kernel("gemm", target)
    result = listing.read("amdgcn", built.stages["amdgcn"])
    product = next(line for line in result.lines if re.match("v_(mfma|wmma)", line.opcode))
    frame = product.frames[0]
    assert "wl.dot" in Path(frame.file).read_text().split("\n")[frame.line - 1]
    assert any(source > target for source, target in jumps(result))
    peak = max(filter(None, listing.live_registers(result)))
    assert 0.6 * built.resources.registers <= peak <= built.resources.registers
    assert "matrices" in explain("amdgcn", product.opcode)


@pytest.mark.parametrize("stage", ["tile-ir", "llvm"])
def test_stages_of_ir_link_to_the_source(stage: str) -> None:
    text = library_kernel("vecadd", "sm_90a").stages[stage]
    lines = listing.read(stage, text).lines
    frame = next(
        line for line in lines if line.opcode in ("add", "fadd") and " f" in line.text
    ).frames[0]
    assert " + " in Path(frame.file).read_text().split("\n")[frame.line - 1]
    assert not any(re.search(r"!dbg|@\d+:", line.text) for line in lines)
    assert [line.text for line in listing.read(stage, text, clean=False).lines] == text.splitlines()


def test_help_takes_the_longest_match() -> None:
    assert "register pair" in explain("sass", "IMAD.WIDE.U32")
    assert "whole warp" in explain("sass", "UIADD3.X")
    assert explain("ptx", "cp.async.bulk.tensor") != explain("ptx", "cp.async.ca")
    assert explain("sass", "UNHEARD") == ""


def test_our_decoder_gives_nvdisasms_listing() -> None:
    source = files("warploom.pad").joinpath("samples/reduce.cu").read_text()
    source += "__global__ void divide(float* x) { x[0] /= x[1]; }"
    ptx = listing.translate(source, Options()).ptx
    cubin = assemble(ptx, Options()).cubin
    texts = decoding.decode_quickly(cubin, "sm_90a", ptx), disassemble(cubin, in_full=True)
    # Only our text has the payload of a NaN.
    ours, theirs = (read_sass(re.sub(r"NAN\(\w+\)", "NAN", x)).lines for x in texts)
    assert [(x.text, x.control, x.ptx_line) for x in ours] == [
        (x.text, x.control, x.ptx_line) for x in theirs
    ]
    same = [one.frames == other.frames for one, other in zip(ours, theirs, strict=True)]
    assert np.mean(same) > 0.9
