"""The commands take a backward kernel: by `--grad`, or by its name in a file."""

from pathlib import Path

import numpy as np
import pytest

from warploom.cli.subject import load_subject
from warploom.measure.differences import MOST_DOUBT, Differences

from ..tuning.conftest import in_process, runner, store  # noqa: F401

EXP = {
    "2 * x[i]": "wl.exp(x[i])",
    "np.arange(n)": "np.linspace(-1, 1, n)",
    "n=300": "n=40",
    "x + x": "np.exp(x)",
    "@double.inputs": 'backward = double.grad("x")\n\n\n@double.inputs',
}
DIFFERENCES = "central differences of the reference function"
UNCHECKED = "nothing checks that the gradients are derived rightly"


def run(warploom, kernel, *options):
    return warploom("run", kernel, "--emulate", "--json", *options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_run_checks_the_gradient_against_differences(warploom, user_file, dtype):
    found = run(warploom, user_file(EXP), "--grad", "x", "--dtype", dtype).json
    assert (found["kernel"], found["reference"], found["passed"]) == ("double_grad", DIFFERENCES, 1)
    assert [output["name"] for output in found["outputs"]] == ["grad_x"]


def test_a_slope_that_is_a_thousandth_off_is_wrong(warploom, user_file):
    kernel = user_file(EXP | {"x + x": "np.exp(x) * 1.001"}).replace(":double", ":backward")
    outcome = run(warploom, kernel)
    assert (outcome.status, outcome.json["reference"]) == (1, DIFFERENCES)
    assert 2e-4 < outcome.json["outputs"][0]["error"] < 3e-3


def test_a_kernel_that_works_in_place_is_checked_at_its_old_contents(warploom, user_file):
    changes = EXP | {"2 * x[i]": "wl.exp(x[i]) + 3 * y[i]", "x + x": "np.exp(x) + 3 * y"}
    found = run(warploom, user_file(changes), "--grad", "x, y").json
    assert (found["reference"], found["passed"], len(found["outputs"])) == (DIFFERENCES, True, 2)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"@double.reference": ""}, "double has no reference function"),
        ({"x + x": "np.exp(x.astype(np.float32))"}, "or not in float64"),
        ({"x + x": "np.exp(x.astype(np.float16))"}, "or not in float64"),
    ],
)
def test_run_says_when_it_cannot_check_the_derivation(warploom, user_file, changes, why):
    outcome = run(warploom, user_file(EXP | changes), "--grad", "x")
    assert (outcome.status, outcome.json["reference"]) == (0, "unoptimised IR")
    assert UNCHECKED in outcome.err
    assert why in outcome.err


def test_a_backward_kernel_may_have_its_own_inputs_and_reference(warploom, user_file):
    own = """
@backward.inputs
def own_inputs():
    x = np.zeros(8, np.float32)
    return x, x + 1, x + 5, x.copy()


@backward.reference
def own_reference(x, y, grad_y, grad_x):
    return np.full(8, 5)


@double.reference"""
    kernel = user_file(EXP | {"@double.reference": own}).replace(":double", ":backward")
    found = run(warploom, kernel).json
    assert (found["reference"], found["passed"]) == ("reference function", True)


def test_the_forward_kernel_runs_only_when_the_backward_one_is_to(user_file):
    subject = load_subject(user_file(EXP), "n=7", "float32", None, "x")
    x, y, incoming, result = subject.arguments
    assert (y.any(), incoming.all(), result.shape) == (False, True, (7,))
    subject.ready(emulate=True)
    np.testing.assert_allclose(y, np.exp(x), rtol=1e-6)


def test_kinks_widen_the_tolerance_as_far_as_they_explain():
    x = np.random.default_rng(0).normal(size=100_000)
    x[:2] = 0
    slopes = Differences(lambda x: [np.maximum(x, 0)], x, [np.ones_like(x)])
    assert 1e-3 < slopes.doubt < MOST_DOUBT
    assert slopes.compare((x > 0) * 1.0, 1e-6).passed
    assert not slopes.compare((x > 0.5) * 1.0, 1e-6).passed


def test_explore_and_view_show_the_forward_lines(warploom, user_file):
    kernel = user_file(EXP)
    remarks = warploom("explore", kernel, "--grad", "x", "--out", "out", "--json").json["remarks"]
    assert [x["line"] for x in remarks if x["text"].startswith("grad_y")] == [9]
    file = kernel.removesuffix(":double")
    shown = warploom("view", file, "--grad", "x", "--stage", "ptx", "--json").json
    assert [x["name"] for x in shown["kernels"]] == ["double_grad"]
    assert {x["source"] for x in shown["rows"] if "st.global" in x["text"]} == {9}
    named = warploom("view", file, "--kernel", "backward", "--stage", "ptx", "--json").json
    assert named["rows"] == shown["rows"]


def test_view_lists_the_launches_as_they_run(warploom, user_file):
    file = user_file({"2 * x[i]": "x[i] * x[0]"}).removesuffix(":double")
    shown = warploom("view", file, "--grad", "x", "--json").json
    names = [x["name"] for x in shown["kernels"]]
    assert names == [f"double_grad_{number}" for number in range(max(len(names), 2))]
    assert [x["text"][:-1] for x in shown["rows"] if x["text"].startswith("double_grad")] == names


def test_a_file_alone_names_its_forward_kernel(warploom, user_file):
    file = user_file(EXP).removesuffix(":double")
    assert warploom("compile", file, "--grad", "x", "--out", "out").status == 0
    assert '"kernel": "double_grad"' in Path("out/double_grad.sm_90a.json").read_text()
    assert "double_grad on" in warploom("occupancy", file, "--grad", "x").out


@pytest.mark.usefixtures("runner", "in_process")
def test_tune_takes_it(warploom, user_file, monkeypatch):
    monkeypatch.setattr("warploom.runtime.devices", tuple)
    found = warploom("tune", user_file(EXP), "--grad", "x", "--max-candidates", 1, "--json").json
    assert Path(found["path"]).parent.name == "double_grad"


@pytest.mark.parametrize(
    ("changes", "name", "options", "said"),
    [
        ({}, "double", ["--grad", "z"], "double has no tensor 'z'"),
        ({}, "backward", ["--grad", "x"], "it is a backward kernel already"),
        ({"def inputs": "def unused(): ...\ndef inputs"}, "backward", [], "must return a tuple"),
        ({"@double.inputs\n": ""}, "backward", [], "put @double.inputs on"),
    ],
)
def test_mistakes(warploom, user_file, changes, name, options, said):
    kernel = user_file(EXP | changes).replace(":double", f":{name}")
    outcome = warploom("run", kernel, *options)
    assert (outcome.status, said in outcome.err) == (1, True), outcome.err


@pytest.mark.gpu
@pytest.mark.parametrize("command", ["run", "bench"])
def test_on_a_gpu(warploom, command):
    outcome = warploom(command, "layernorm", "--grad", "x,weight", "--dtype", "bfloat16", "--json")
    assert (outcome.status, "layernorm_grad" in outcome.out) == (0, True), outcome.err
