from pathlib import Path

import numpy as np
import pytest

from warploom.jit import Compiled

NO_REFERENCE = {"@double.reference": ""}


def test_a_library_kernel_is_verified(warploom) -> None:
    outcome = warploom("run", "vecadd", "--shape", "n=257", "--dtype", "bfloat16", "--emulate")
    assert outcome.status == 0
    assert "vecadd(n=257) in bfloat16 for sm_90a on the emulator" in outcome.out
    assert "tolerance 0.0156" in outcome.out
    assert outcome.out.endswith("verified against the reference function\n")


def test_the_report_as_json(warploom, user_file) -> None:
    kernel = user_file({"return x + x": "print('chatter')\n    return x + x"})
    outcome = warploom("run", kernel, "--dtype", "int32", "--target=sm_80", "--emulate", "--json")
    assert outcome.json == {
        "version": 1,
        "kernel": "double",
        "dtype": "int32",
        "shape": {"n": 300},
        "target": "sm_80",
        "device": "emulator",
        "reference": "reference function",
        "outputs": [{"name": "y", "error": 0, "tolerance": 0, "passed": True, "unwritten": 0}],
        "passed": True,
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_a_file_in_any_common_encoding_runs(warploom, user_file, encoding: str) -> None:
    kernel = user_file({"2 * x[i]": "2 * x[i]  # größer", "\n": "\r\n"}, encoding)
    assert warploom("run", kernel).status == 0


def test_a_file_with_one_kernel_needs_no_name_and_imports_its_neighbours(warploom, user_file):
    path = Path(user_file({"import numpy as np": "from beside import np"}).removesuffix(":double"))
    path.with_name("beside.py").write_text("import numpy as np")
    assert warploom("run", path).status == 0


def test_an_empty_tensor_is_right(warploom, user_file) -> None:
    assert warploom("run", user_file(), "--shape", "n=0").status == 0


def test_a_wrong_result_exits_with_1(warploom, user_file) -> None:
    outcome = warploom("run", user_file({"2 * x[i]": "2 * x[i] + 1"}))
    assert outcome.status == 1
    assert "y: wrong, error " in outcome.out


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x + z", ":19:16: the reference function of double raised NameError"),
        ("x, x", "gives 2 arrays for 1 outputs"),
        ("x[1:]", "has shape (299,), not (300,)"),
        ("None", "not an array of real numbers"),
    ],
)
def test_a_mistake_in_the_reference_is_shown(warploom, user_file, body: str, message: str) -> None:
    outcome = warploom("run", user_file({"x + x": body}))
    assert outcome.status == 1
    assert message in outcome.err


@pytest.mark.parametrize(
    "changes",
    [
        {"y[i] = 2 * x[i]": "y[i] = y[i] + x[i]", "np.zeros": "np.ones", "x + x": "x + y"},
        {"return np.arange(n).astype(dtype), np.zeros(n, dtype)": "return [np.ones(n, dtype)] * 2"},
    ],
    ids=["accumulates", "in place"],
)
def test_an_output_that_is_read_keeps_its_contents(warploom, user_file, changes) -> None:
    assert warploom("run", user_file(changes)).status == 0


@pytest.mark.parametrize("more", [{}, NO_REFERENCE])
def test_a_kernel_may_leave_elements_alone(warploom, user_file, more) -> None:
    changes = {"y[i] = 2": "y[i + 1] = 2", "x + x": "np.append(0, 2 * x[:-1])"}
    outcome = warploom("run", user_file(changes | more), "--json")
    assert (outcome.status, outcome.json["outputs"][0]["unwritten"]) == (0, 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "int32"])
@pytest.mark.parametrize("changes", [{}, NO_REFERENCE])
def test_poison_shows_a_skipped_store_of_zero(warploom, user_file, monkeypatch, changes, dtype):
    emulate = Compiled.emulate

    def skip_the_first(built: Compiled, x: np.ndarray, y: np.ndarray, stage: str | None = None):
        before = y[0]
        emulate(built, x, y, stage=stage)
        if stage is None:
            y[0] = before

    arguments = "run", user_file(changes), "--emulate", "--dtype", dtype
    assert warploom(*arguments).status == 0
    monkeypatch.setattr(Compiled, "emulate", skip_the_first)
    outcome = warploom(*arguments)
    assert outcome.status == 1
    assert "1 of its elements never written" in outcome.out
    assert ("unoptimised IR" in outcome.out) == bool(changes)


def test_demanding_an_absent_gpu_exits_with_77(warploom, monkeypatch) -> None:
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")
    outcome = warploom("run", "vecadd", "--gpu")
    assert outcome.status == 77
    assert "--gpu was given, but WARPLOOM_EMULATE is set" in outcome.err


@pytest.mark.gpu
def test_a_kernel_runs_on_the_gpu(warploom) -> None:
    outcome = warploom("run", "gemm", "--dtype", "float16", "--gpu", "--json")
    assert outcome.json["passed"]
    assert outcome.json["device"] != "emulator"


def test_an_optional_tensor_may_be_none(warploom, user_file) -> None:
    changes = {
        "y: wl.Tensor)": "y: wl.Tensor, bias: wl.Tensor | None)",
        "np.zeros(n, dtype)": "np.zeros(n, dtype), None",
        "reference(x, y)": "reference(x, y, bias)",
    }
    assert warploom("run", user_file(changes), "--emulate").status == 0
