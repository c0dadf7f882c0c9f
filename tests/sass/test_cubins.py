"""Round trips and edits. nvdisasm, which reads the metadata too, judges the results."""

import random
import re
import struct
from contextlib import suppress

import numpy as np
import pytest

from warploom import elf, sass, toolchain
from warploom.errors import ArgumentError, WarploomError
from warploom.runtime.cubins import launch_cubin
from warploom.sass.architectures import ARCHITECTURES
from warploom.sass.cubin.reader import Cubin


def with_nops(source):
    return re.sub(r"\}$", "}\nNOP", source, flags=re.MULTILINE)


def at(cubin, offset):
    target, (kernel,) = sass.read_cubin(cubin)
    return sass.decode(kernel.code, target)[offset // 16].text


@pytest.mark.parametrize("target", ARCHITECTURES)
def test_a_round_trip_changes_nothing(branchy, target):
    cubin = branchy(target)
    source = sass.disassemble(cubin)
    built = sass.assemble(source)
    assert built.kernels[0].code == sass.read_cubin(cubin)[1][0].code
    assert (built.cubin, built.warnings) == (cubin, ())
    assert source.count("!RawInstruction") <= 1


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_120"])
def test_everything_follows_moved_code(branchy, target):
    old = branchy(target)
    built = sass.assemble(with_nops(sass.disassemble(old, embed=False)), base=old)
    before, after = (Cubin(each).originals["branchy"] for each in (old, built.cubin))
    assert after.kernel.code[::32][: len(before.kernel.code) // 16] == before.kernel.code[::16]
    assert before.sites
    assert after.sites == {2 * site for site in before.sites}
    assert after.functions == {2 * offset for offset in before.functions}
    ((_, targets),) = before.indirect_branches
    table = struct.pack(f"<{len(targets)}I", *(2 * target for target in targets))
    assert table in elf.read(built.cubin).section(".nv.constant2.branchy").data
    (exits,) = (each.words for each in after.attributes if each.code == 0x1C)
    assert {at(built.cubin, offset).split()[-1] for offset in exits} == {"EXIT"}
    assert "line tables" in built.warnings[0].message

    listing = toolchain.disassemble(built.cubin)
    call = re.search(r"/\*(\w+)\*/\s+CALL\.REL\.NOINC `\(\$", listing)
    assert re.search(rf"MOV R\d+, {int(call[1], 16) + 32:#x} ", listing)


def test_a_replaced_instruction_raises_the_register_count_and_keeps_the_lines(branchy):
    source = sass.disassemble(branchy("sm_80"))
    built = sass.assemble(re.sub(r"    NOP ", "    MOV R99, RZ ", source, count=1))
    file = elf.read(built.cubin)
    assert sass.read_cubin(built.cubin)[1][0].registers == 102
    assert file.section(".text.branchy").info >> 24 == 102
    assert file.section(".debug_line").data


def test_memory_that_the_source_does_not_declare_is_kept(branchy):
    source = re.sub(r"!(Shared|Param).*", "", with_nops(sass.disassemble(branchy("sm_90a"))))
    (edited,) = sass.read_cubin(sass.assemble(source).cubin)[1]
    assert (edited.shared_bytes, len(edited.parameters)) == (128, 2)


def test_a_deleted_instruction_takes_its_records_along(branchy):
    source = sass.disassemble(branchy("sm_90a"))
    edited, count = re.subn(r"\.I_\w+: SHFL.*\n", "", source)
    before, after = (
        Cubin(each).originals["branchy"].sites
        for each in (branchy("sm_90a"), sass.assemble(edited).cubin)
    )
    assert len(after) == len(before) - count < len(before)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"(\.I_\w+:) ", r"\1 NOP\n", "no longer on the instruction"),
        (r"\.L_\w+:\n(?=.*STG)", "", "label"),
        ("!Param 4", "!Param 8", "parameters differ"),
        ("!Kernel branchy", "!Kernel other", "no kernel other"),
        ("!Arch sm_90a", "!Arch sm_90", "original is for sm_90a"),
    ],
)
def test_unsafe_edits_are_refused(branchy, pattern, replacement, message):
    source = re.sub(pattern, replacement, sass.disassemble(branchy("sm_90a")))
    with pytest.raises(sass.AssemblyError, match=message):
        sass.assemble(source)


def test_code_with_unknown_metadata_or_branches_cannot_move(kernel):
    file = elf.read(kernel("NOP").cubin)
    file.section(".nv.info.k").data += struct.pack("<BBHI", 4, 0xEE, 4, 16)
    with pytest.raises(sass.AssemblyError, match="0xee is unknown"):
        sass.assemble(with_nops(sass.disassemble(elf.write(file))))
    strange = kernel("!RawInstruction 0x7fff 0x0 0x0 0x000fe200").cubin
    with pytest.raises(sass.AssemblyError, match="may be a branch"):
        sass.assemble(with_nops(sass.disassemble(strange)))


@pytest.mark.parametrize("target", ["sm_75", "sm_90a", "sm_100"])
def test_nvdisasm_reads_a_new_cubin(kernel, target):
    listing = toolchain.disassemble(kernel("!Shared 8\n!Param 8\nS2R R0, SR_TID.X", target).cubin)
    assert re.search(rf"(?s)\.target\s+{target}\n.*S2R R0, SR_TID.X ;.*EXIT", listing)


def test_a_damaged_cubin_gives_no_other_error(kernel):
    cubin, rng, survivors = kernel("!Param 8\n!Shared 4\nBRA 0x0").cubin, random.Random(4), 0
    for _ in range(600):
        damaged = bytearray(cubin)
        damaged[rng.randrange(len(cubin))] = rng.choice([0, 1, 4, 9, 0x7F, 0xFF])
        with suppress(WarploomError):
            sass.assemble(with_nops(sass.disassemble(bytes(damaged))))
            survivors += 1
    assert 0 < survivors < 600


def test_a_launch_needs_widths_and_sizes():
    with pytest.raises(ArgumentError, match="argument 2 is a number with no width"):
        launch_cubin(b"", "k", np.zeros(1), 7)
    with pytest.raises(ArgumentError, match="one to three sizes"):
        launch_cubin(b"", "k", grid=(1, 0))
