"""The examples in the manual work as they are printed."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def example(page: str, start: str) -> str:
    blocks = re.findall(r"^```\w*\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S)
    return next(block for block in blocks if block.startswith(start))


def test_the_ir_example_goes_through_passes(warploom) -> None:
    Path("gemm.ir").write_text(example("ir.md", "warploom-ir"))
    outcome = warploom("opt", "gemm.ir", "--passes", "canonicalize,cse,fuse,outline,reread,tile")
    assert re.search(r"dot\(.* : f32\[m:\d+, n:\d+\]", outcome.out), outcome.err


def test_the_kernel_example_is_verified(warploom) -> None:
    Path("scale.py").write_text(example("command-line.md", "import numpy"))
    outcome = warploom("run", "scale.py:scale", "--emulate", "--target", "sm_80")
    assert outcome.out.endswith("verified against the reference function\n"), outcome.err
