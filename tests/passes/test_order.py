"""The list of passes, and golden files that show their work. `--update-golden` rewrites them."""

import re
from pathlib import Path

import pytest

import warploom as wl
from warploom import passes
from warploom.ir import ops, to_text
from warploom.kernels.catalog import KERNELS

from .harness import DEFAULT, stages

GOLDEN = Path(__file__).parent / "golden"


def test_the_order_is_locked():
    assert [step.name for step in passes.PASSES] == [
        *("canonicalize", "cse", "fuse", "outline", "guard-writes", "pad-rows", "one-pass"),
        "unroll-windows",
        *("split-topk", "persist", "unflatten-sums", "flatten-axes"),
        *("cover", "walk-scans", "reread", "prepare-operands", "orient", "forward-stores"),
        *("split-reduction", "tile-grid", "extremes-first", "walk-rows"),
        *("tile", "choose-grain"),
        *("strip-mine", "drop-facts"),
        *("coarsen", "share-loads", "merge-accesses", "mask-edges"),
        *("reverse-loops", "spread-scans"),
        *("distribute", "log-reports", "privatize"),
        *("share-totals", "defer-reductions", "hoist"),
        *("infer-layouts", "defer-exchanges"),
        *("promote-sums", "promote-shared", "pipeline", "fold-scales"),
        *("dynamic-scheduler", "free-warps", "allocate-shared", "insert-barriers", "vectorize"),
        "realign",
        "batch-loads",
        *("lower-to-threads", "overlap-launches", "prefetch-l2", "defer-shuffles"),
        *("fold-exponents", "skip-selects", "expand-math", "unroll"),
    ]


def library(name, target="sm_90a", schedule=DEFAULT):
    half = "bfloat16"
    rows, square, heads = wl.spec((64, 1000), half), wl.spec((4096,) * 2, half), (4, 16, 4096, 128)
    arguments = {
        "fused_gelu": [wl.spec((4096,), "float32")] * 3,
        "softmax": [rows] * 2,
        "gemm": [square] * 3,
        "attention": [*[wl.spec(heads, half)] * 4, 0.1, True],
    }
    return stages(KERNELS[name], *arguments[name], schedule=schedule, target=target)


@pytest.mark.parametrize(
    ("name", "target", "stage"),
    [
        ("fused_gelu", "sm_90a", "cse"),
        ("fused_gelu", "sm_90a", "fuse"),
        ("softmax", "sm_90a", "mask-edges"),
        ("softmax", "sm_90a", "vectorize"),
        ("softmax", "sm_90a", "lower-to-threads"),
        ("gemm", "sm_90a", "tile"),
        ("gemm", "sm_90a", "pipeline"),
        ("gemm", "sm_80", "pipeline"),
    ],
)
def test_golden(name, target, stage, request):
    text = re.sub(r"(?m)^file .*\n| +@\d+:\d+:\d+", "", to_text(library(name, target)[stage]))
    path = GOLDEN / f"{name}.{target}.{stage}.ir"
    if request.config.getoption("--update-golden"):
        path.write_text(text)
    assert text == path.read_text()


@pytest.mark.parametrize(
    ("name", "target"), [("attention", "sm_90a"), ("attention", "sm_80"), ("gemm", "sm_80")]
)
def test_the_main_loop_has_no_mask_for_its_own_axis(name, target):
    def masks(loop):
        compared = [op.result for op in loop.body.find(ops.Apply) if op.function in ("lt", "le")]
        return [mask for mask in compared if loop.axis in mask.tile.sizes]

    program = library(name, target)["pipeline"]
    main, edge = (x for x in program.body.find(ops.For) if x.axis and x.body.find(ops.Dot))
    assert not masks(main)
    assert masks(edge)


def test_compiling_twice_gives_the_same_text():
    first, second = ({k: to_text(v) for k, v in library("attention").items()} for _ in range(2))
    assert first == second
