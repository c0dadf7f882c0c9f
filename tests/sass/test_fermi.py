"""Fermi against asfermi's own output, in `fermi/`."""

from pathlib import Path

import pytest

from warploom import elf, sass

DATA = Path(__file__).with_name("fermi")


def words(built):
    code = built.kernels[0].code
    return [f"{int.from_bytes(code[n : n + 8], 'little'):016x}" for n in range(0, len(code), 8)]


def test_every_vector_is_reproduced(kernel):
    rows = [line.split("\t") for line in (DATA / "vectors.tsv").read_text().splitlines()[1:]]
    assert len(rows) == 1500
    assert [(text, word) for text, word in rows if words(kernel(text, "sm_20"))[0] != word] == []


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("name", ["block_sum", "scale_table"])
def test_cubins_are_reproduced(name, bits):
    built = sass.assemble((DATA / f"{name}.s").read_text(), "sm_20", bits=bits)
    assert built.cubin == (DATA / f"{name}.{bits}.cubin").read_bytes()


def test_a_source_that_names_no_target_is_recognised():
    built = sass.assemble((DATA / "scale_table.s").read_text())
    assert built.cubin == (DATA / "scale_table.32.cubin").read_bytes()
    assert "taken as sm_20" in built.warnings[0].message


@pytest.mark.parametrize(
    "junk",
    [
        *("MOV R1x, R2", "MOV R100, R2", "MOV R63, R2", "MOV32I R0, 0x123456789", "MOV R0.CC, R1"),
        *("LD R0, [R1", "FADD R0, |R1, R2", "MOV R0, R1,", "MOV R0, foo", "MOV32I R0, -F1.0"),
        *("IMDA R0, R1, R2, R3", "LD.64 R1, [R2]", "LD.128 R2, [R4]", "LD.E R0, [R1]"),
        *("DADD R0, R1, R2", "SEL R0, R1, R2", "VOTE.ALL R0, P0", "IADD R0, -R1, -R2"),
        *("@P0 SSY 0x10", "BRA !nowhere", "ISETP.AND P0, pt, R0, R1", "MOV R0, 0x100000"),
    ],
)
def test_junk_is_refused_at_its_line(kernel, junk):
    with pytest.raises(sass.AssemblyError) as caught:
        kernel(junk, "sm_20")
    assert caught.value.location.line == 2


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("LD R0, [R1-0x4]", "LD R0, [R1+-0x4]"),
        ("LD R0, [R1+16]", "LD R0, [R1+0x10]"),
        ("MOV R0, -0x5", "MOV R0, 0xffffb"),
        ("DMUL R0, R2, F1.5", "DMUL R0, R2, 0x3ff80"),
        ("@PT EXIT", "EXIT"),
        ("BAR.SYNC 0x1", "BAR.RED.POPC RZ, 0x1"),
        ("!SetInstructionParser nvidia\nFADD R0, R1, 1.5", "FADD R0, R1, F1.5"),
    ],
)
def test_what_asfermi_got_wrong_or_refused_means_what_it_says(kernel, written, meant):
    assert words(kernel(written, "sm_20")) == words(kernel(meant, "sm_20"))


@pytest.mark.parametrize("bits", [32, 64])
def test_a_patch_changes_only_its_bytes(bits):
    cubin = (DATA / f"block_sum.{bits}.cubin").read_bytes()
    start = elf.read(cubin).section(".text.idle").offset + 8
    patched = sass.patch(cubin, ".text.idle", 8, "NOP").cubin
    assert patched == cubin[:start] + bytes.fromhex("e41d000000000040") + cubin[start + 8 :]
    with pytest.raises(sass.AssemblyError, match="do not fit"):
        sass.patch(cubin, ".text.idle", 8, "!Unroll 9\nNOP")
