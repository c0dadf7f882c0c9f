"""Control codes that are filled in, and the hazards of written ones."""

import re

import pytest

from warploom import sass
from warploom.sass.encoding.control import Control

LOAD = "LDS R0, [R1] {stall=2 write=3 read=4}\n"


def messages(built):
    return [(warning.location.line, warning.message) for warning in built.warnings]


def controls(built):
    return [each.control for each in sass.decode(built.kernels[0].code, built.target)]


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        (f"{LOAD}MOV R2, R0 {{stall=1}}", 3, "write R0; wait on barrier 3"),
        (f"{LOAD}MOV R0, RZ {{stall=1 wait=4}}", 3, "write R0; wait on barrier 3"),
        (f"{LOAD}MOV R1, RZ {{stall=1}}", 3, "read R1; wait on barrier 3 or 4"),
        ("LDS.64 R0, [R4] {stall=2}\nMOV R2, R1 {stall=1}", 3, "a write barrier"),
        (f"a: MOV R2, R0 {{stall=4}}\n{LOAD}@P0 BRA `(a) {{stall=5}}", 2, "LDS on line 3"),
        ("FADD R0, R1, R2 {stall=2}\nFMUL R3, R0, R0 {stall=1}", 3, "R0 is used 2 cycles after"),
        ("ISETP.GT.AND P0, PT, R0, RZ, PT {stall=5}\n@P0 MOV R1, R2 {stall=1}", 3, "P0 is used 5"),
    ],
)
def test_hazards_are_found(kernel, body, line, message):
    ((found_line, found),) = messages(kernel(body))
    assert found_line == line
    assert message in found


@pytest.mark.parametrize(
    "body",
    [
        f"{LOAD}MOV R2, R0 {{stall=1 wait=3}}",
        f"LDS R5, [R1] {{stall=2}}\n{LOAD}MOV R2, R5 {{stall=1 wait=3}}",
        f"@P0 {LOAD}@!P0 MOV R0, RZ {{stall=1}}",
        "FADD R0, R1, R2 {stall=2}\nNOP {stall=2}\nFMUL R3, R0, R0 {stall=1}",
    ],
)
def test_sound_code_raises_no_alarm(kernel, body):
    assert messages(kernel(body)) == []


def test_code_that_runs_off_its_end_is_warned_of():
    assert "runs off" in sass.assemble("!Kernel k\n@P0 EXIT\n!EndKernel").warnings[0].message


def test_a_load_is_awaited_by_its_user_alone(kernel):
    load, other, user = controls(kernel("LDS R0, [R1]\nMOV R4, R5\nFADD R2, R0, R0"))[:3]
    assert (other.wait, user.wait) == (0, 1 << load.write)


def test_a_uniform_source_is_not_overwritten_at_once(kernel):
    body = "UIMAD.WIDE.U32 UR6, UR9, 0x20, URZ\nUIMAD.WIDE.U32 UR8, UR8, 0x40, URZ"
    assert controls(kernel(body))[0].stall >= 2


def test_written_codes_are_kept_and_made_safe_around(kernel):
    built = kernel("FADD R0, R1, R2 {stall=1}\nLDS R3, [R0]\nMOV R4, R3 {stall=7}")
    code = sass.decode(built.kernels[0].code, "sm_90a")[:5]
    assert [each.text.split()[0] for each in code] == ["FADD", "NOP", "LDS", "NOP", "MOV"]
    assert (code[0].control, code[4].control) == (Control(1), Control(7))
    assert code[3].control.wait >> code[2].control.write & 1


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_90a", "sm_120"])
def test_filled_codes_pass_the_checker_and_stripped_waits_do_not(branchy, target):
    filled = sass.assemble(sass.disassemble(branchy(target), controls=False)).cubin
    source = sass.disassemble(filled)
    assert messages(sass.assemble(source)) == []
    assert len(sass.assemble(re.sub(r" wait=[\d,]+", "", source)).warnings) >= 5
