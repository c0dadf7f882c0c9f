"""How `run` and `compile` refuse a kernel, or its options, before they compile anything."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gem", "use file.py:name, or one of vecadd, gemm"),
        ("[bold]gem[/]", "no kernel '[bold]gem[/]'"),
        ("absent.py:f", "cannot read absent.py: no such file"),
        ("gemm --shape 512", "cannot read '512' as a size"),
        ("gemm --shape m=-1", "cannot read 'm=-1' as a size"),
        ("gemm --shape m=1,m=2", "gives m twice"),
        ("gemm --shape q=1", "gemm has no size q\nhint: its sizes are m, n, k"),
        ("vecadd --shape n=999999999999999999", "the inputs function of vecadd raised"),
        ("gemm --dtype fp16", "unknown dtype 'fp16'"),
        ("gemm --target sm_10", "unknown target 'sm_10'"),
        ("gemm --schedule {", "the schedule is not JSON"),
        ("gemm --schedule absent.json", "cannot read absent.json"),
    ],
)
def test_a_bad_option_is_named(warploom, line: str, message: str) -> None:
    outcome = warploom("run", *line.split())
    assert outcome.status == 1
    assert message in outcome.err


def test_a_bad_schedule_file_is_named(warploom) -> None:
    Path("fast.json").write_text('{"version": 1, "warps": 0}', encoding="utf-16")
    assert "fast.json: warps must be" in warploom("run", "gemm", "--schedule", "fast.json").err


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("import numpy as np", "import numpy as", 1, "SyntaxError"),
        ("import numpy as np", "raise SystemExit(0)", 1, "größe.py raised SystemExit"),
        ("np.arange(n)", "np.arange(n).reshape(7, 7)", 14, "inputs function of double raised"),
        ("np.zeros(n, dtype)", "np.linalg.inv(np.zeros((2, 2)))", 14, "raised LinAlgError"),
        (", np.zeros(n, dtype)", "", 12, "must return a tuple, not ndarray"),
        ("@double.inputs", "", 6, "hint: put @double.inputs on a function"),
        ("2 * x[i]", "2 * z[i]", 9, "z"),
    ],
)
def test_a_mistake_shows_the_users_line(warploom, user_file, old, new, line, message) -> None:
    kernel = user_file({old: new})
    path = Path(kernel.removesuffix(":double"))
    outcome = warploom("compile", kernel, "--out", "made")
    assert outcome.status == 1
    assert outcome.err.startswith(f"error: {path}:{line}:")
    assert path.read_text(encoding="utf-8").splitlines()[line - 1].strip() in outcome.err
    assert message in outcome.err
    assert not Path("made").exists()


def test_a_wrong_name_lists_the_kernels_in_the_file(warploom, user_file) -> None:
    kernel = user_file()
    assert f"hint: use {kernel}" in warploom("run", kernel.replace(":double", ":triple")).err
    assert "@wl.kernel" in warploom("run", kernel.replace(":double", ":inputs")).err


def test_a_size_without_a_default_must_be_given(warploom, user_file) -> None:
    outcome = warploom("run", user_file({"n=300": "n"}))
    assert "double has no default for n\nhint: add --shape n=" in outcome.err
