"""What the fast kernels rely on, as it appears in the SASS."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

from warploom.codegen import build
from warploom.ir.parser import parse
from warploom.targets import TARGETS
from warploom.toolchain import disassemble


@cache
def compiled(name):
    """The binary of an IR file, its SASS, and how often each opcode occurs."""
    binary = build(parse(Path(__file__).with_name(f"{name}.ir").read_text()), TARGETS["sm_90a"])
    sass = disassemble(binary.image)
    return binary, sass, Counter(re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@\S+ )?(\w+)", sass))


def test_wgmma_stays_in_flight_round_a_loop():
    binary, sass, counts = compiled("gemm_loop")
    assert binary.notices == ()
    assert (binary.kernels[0].spill_bytes, binary.kernels[0].stack_bytes) == (0, 0)
    assert counts["HGMMA"] == 4, "the loop was unrolled"
    assert sass.count("WARPGROUP.DEPBAR") == 2


def test_constant_offsets_become_immediates():
    _, sass, _ = compiled("gemm_loop")
    bases = re.findall(r"STS\.128 \[(\w+)", sass)
    assert (len(bases), len(set(bases))) == (16, 1)
    assert re.search(r"SYNCS\.PHASECHK.*\+0x30000\]", sass)
    _, sass, _ = compiled("attention_loop")
    bases = re.findall(r"STG\.E\.128 desc\[\w+\]\[(\w+)", sass)
    assert (len(bases), len(set(bases))) == (8, 1)


def test_pairs_reach_wgmma_round_a_loop_without_repacking():
    binary, _, counts = compiled("attention_loop")
    assert binary.notices == ()
    assert (counts["F2FP"], counts["PRMT"]) == (4 + 32, 0)


def test_a_masked_stream_converts_in_pairs_and_shares_its_reciprocal():
    _, sass, counts = compiled("stream")
    assert len(re.findall(r"@!?P\d LDG\.E\.128\.CONSTANT", sass)) == 2
    assert (counts["MUFU"], counts["F2FP"]) == (1, 8)
    assert counts["PRMT"] + counts["SHF"] + counts["LOP3"] <= 16 + 2
