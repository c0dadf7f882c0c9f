"""`warploom asm` and `warploom disasm`."""

import re
import shutil
from pathlib import Path

import pytest

from warploom import sass

ROOT = Path(__file__).parents[2]
FERMI = ROOT / "tests/sass/fermi"


@pytest.mark.parametrize("name", ["reverse", "powers", "fetch"])
def test_an_example_goes_there_and_back(warploom, name):
    built = warploom("asm", ROOT / f"examples/sass/{name}.sass", "-o", "a.cubin", "--json")
    assert (built.json["kernels"][0]["name"], built.json["warnings"]) == (name, [])
    Path("a.sass").write_text(warploom("disasm", "a.cubin").out)
    assert warploom("asm", "a.sass", "-o", "b.cubin", "--strict").status == 0
    assert Path("a.cubin").read_bytes() == Path("b.cubin").read_bytes()


def test_the_manuals_example_assembles(warploom):
    page = (ROOT / "docs/assembler.md").read_text("utf-8")
    Path("fill.sass").write_text(re.search(r"```sass\n(.*?)```", page, re.S)[1])
    assert warploom("asm", "fill.sass", "-o", "fill.cubin", "--strict").status == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "latin-1"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_any_text_and_path_gives_the_clean_files_cubin(warploom, encoding, line_end):
    clean = (ROOT / "examples/sass/powers.sass").read_text()
    text = "// größe\x85 EXIT\n" + clean.replace(" ", "\t")
    Path("my größe\t.sass").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert warploom("asm", "my größe\t.sass", "-o", "a b/c.cubin").status == 0
    assert Path("a b/c.cubin").read_bytes() == sass.assemble(clean).cubin
    assert warploom("disasm", "a b/c.cubin", "--json").json["kernels"] == ["powers"]


def test_the_manual_names_all_that_is_public():
    page = (ROOT / "docs/assembler.md").read_text("utf-8")
    assert [name for name in sass.__all__ if not re.search(rf"`{name}[`(]", page)] == []


def test_a_failure_names_its_place_and_writes_nothing(warploom):
    Path("bad.sass").write_text("!Kernel k\n  MOV R0, R300\n!EndKernel\n")
    Path("out.cubin").write_text("before")
    outcome = warploom("asm", "bad.sass", "-o", "out.cubin")
    assert (outcome.status, Path("out.cubin").read_text()) == (1, "before")
    assert outcome.err.startswith("error: bad.sass:2:11: there is no R300")
    assert "out.cubin: this is not an ELF file" in warploom("disasm", "out.cubin").err


def test_hazards_warn_and_fail_only_when_strict(warploom):
    arguments = "asm", ROOT / "examples/sass/latency.sass", "-o", "a.cubin"
    assert (warploom(*arguments, "--strict").status, Path("a.cubin").exists()) == (1, False)
    assert "too short a stall" in warploom(*arguments).err
    assert warploom(*arguments, "--no-hazards", "--strict").status == 0


def test_asfermis_command_lines_carry_over(warploom):
    assert warploom("asm", FERMI / "scale_table.s", "-o", "a.cubin", "-sm_20", "-64").status == 0
    assert Path("a.cubin").read_bytes() == (FERMI / "scale_table.64.cubin").read_bytes()
    shutil.copyfile(FERMI / "block_sum.32.cubin", "b.cubin")
    assert warploom("asm", "-I", "NOP; NOP", "-r", "b.cubin", ".text.idle", "0x0").status == 0
    assert bytes.fromhex("e41d000000000040") * 3 in Path("b.cubin").read_bytes()
    assert warploom("asm", "-I", "NOP").status == 2
