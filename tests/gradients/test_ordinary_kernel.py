"""A backward kernel takes all that any other kernel takes."""

import inspect
import json

import numpy as np
import pytest

import warploom as wl
from warploom import codegen, runtime
from warploom.jit.gradients import training_pair
from warploom.jit.manifest import manifest
from warploom.jit.tuning.store import Entry, Record, Trial

from ..tuning.conftest import in_process, runner, store  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::warploom.EmulationWarning")


def cube(x: wl.Tensor, w: wl.Tensor, y: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        squared = x[i] * x[i]
        y[i] = squared * x[i] * w[i]


@pytest.fixture
def backward():
    return wl.kernel(cube).grad("x")


def arguments(size=40):
    x, w, incoming = np.random.default_rng(0).normal(size=(3, size)).astype(np.float32)
    return x, w, x**3 * w, incoming, np.full(size, np.nan, np.float32)


def assert_right(x, w, y, incoming, result):
    np.testing.assert_allclose(result, 3 * x * x * w * incoming, rtol=1e-5)


def test_it_has_its_own_name_and_parameters(backward):
    assert repr(backward) == "<kernel cube_grad with Schedule()>"
    assert repr(backward.compile(*arguments())) == "<cube_grad compiled for sm_90a>"
    assert str(inspect.signature(backward)) == "(x, w, y, *, grad_w=None, grad_y=None, grad_x)"


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_it_takes_a_schedule_and_a_target(backward, target):
    given = arguments()
    built = backward.with_schedule(wl.Schedule().tile(i=256).warps(2)).compile(
        *given, target=target
    )
    assert built.resources.threads == 2 * built.target.lanes
    built.emulate(*given)
    assert_right(*given)


def test_its_stages_and_remarks_lead_to_the_forward_source(backward):
    built, (lines, first) = backward.compile(*arguments()), inspect.getsourcelines(cube)
    assert built.stages["source"] == "".join(lines)
    assert "kernel cube_grad" in built.stages["tile-ir"]
    (load,) = (x for x in built.remarks if x.text.startswith("grad_y"))
    assert (load.location.file, load.location.line) == (__file__, first + 3)


def test_it_goes_through_mlir(backward):
    pytest.importorskip("mlir", reason="needs the mlir extra")
    built = backward.compile(*arguments(), via="mlir")
    assert "cube_grad" in built.stages["mlir"]
    assert b"cube_grad" in built.binary


def test_its_manifest_names_the_gradients(backward):
    given = arguments()
    found = json.loads(manifest(backward.compile(*given), given, "code.cubin"))
    tensors = [x["name"] for x in found["arguments"] if x["kind"] == "tensor"]
    assert (found["kernel"], tensors) == ("cube_grad", ["x", "w", "y", "grad_y", "grad_x"])
    assert [x["arguments"] for x in found["buffers"] if x["written"]] == [["grad_x"]]


def test_precompile_takes_ranges_and_fills_the_disk_cache(backward, monkeypatch, tmp_path):
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("warploom.jit.precompile.usable_cores", lambda: 1)
    assert backward.precompile(*[wl.spec(range(32, 65, 16), "float32")] * 5, target="sm_90a")
    monkeypatch.setattr(codegen, "build", lambda *_: pytest.fail("it was built again"))
    again = wl.kernel(cube).grad("x").compile(*[wl.spec(48, "float32")] * 5, target="sm_90a")
    assert b"cube_grad" in again.binary


@pytest.mark.usefixtures("runner", "in_process")
def test_a_search_is_stored_and_resumed(backward):
    def search(kernel, *given):
        return kernel.tune(*given, max_candidates=2, workers=1, seconds=600)

    first = search(backward, *arguments())
    assert [trial.status for trial in first.trials] == ["ok", "ok"]
    assert search(wl.kernel(cube).grad("x"), *arguments()).resumed == 2
    assert first.path.parent.name == "cube_grad"


def test_a_winner_serves_its_own_gradients_however_they_are_derived(backward, driver, monkeypatch):
    def warps(*names, **options):
        wl.kernel(cube).grad(*names, **options)(*arguments(512))
        return driver.launches[-1].threads // 32

    variant, call = backward.trace(*arguments(512))
    winner = Trial(wl.Schedule().warps(16), "ok", 1e-6, 2.0)
    entry = Entry(variant, call.sizes, wl.Schedule(), runtime.get_device().name)
    entry.save(Record("", winner=winner))
    assert 16 not in (warps("w"), warps("x", "y"), warps("x", deterministic=True))
    monkeypatch.setattr("warploom.gradients.derivation.tidy", lambda program: None)
    assert warps("x") == 16


def test_a_forward_kernel_that_saves_keeps_its_winner(driver):
    kernel, given = wl.kernel(cube), arguments(512)[:3]
    variant, call = kernel.trace(*given)
    winner = Trial(wl.Schedule().warps(16), "ok", 1e-6, 2.0)
    Entry(variant, call.sizes, wl.Schedule(), runtime.get_device().name).save(
        Record("", winner=winner)
    )
    training_pair(kernel, ["x"]).forward(*given)
    assert driver.launches[-1].threads == 16 * 32


@pytest.mark.parametrize("shape", [(41,), (40, 1)])
@pytest.mark.parametrize(("place", "name"), [(3, "y"), (4, "x")])
def test_a_gradient_of_another_shape_is_refused(backward, shape, place, name):
    given = [*arguments()]
    given[place] = np.zeros(shape, np.float32)
    with pytest.raises(wl.ArgumentError) as caught:
        backward(*given)
    assert caught.value.message == f"grad_{name} has shape {shape}, but {name} has (40,)"


def test_compiled_code_refuses_what_the_kernel_refuses(backward):
    x, w, y, incoming, result = given = arguments()
    built = backward.compile(*given)
    with pytest.raises(wl.ArgumentError, match=r"grad_x has shape \(8,\), but x has \(40,\)"):
        built.emulate(x, w, y, incoming, result[:8])
    with pytest.raises(wl.ArgumentError, match="needs x, which shares memory with an output"):
        built.emulate(x, w, x, incoming, result)


def test_another_kernel_cannot_call_it():
    forward = wl.kernel(cube)
    backward = forward.grad("x")

    def calls(x: wl.Tensor, y: wl.Tensor) -> None:
        backward(x, x, y)

    def derives(x: wl.Tensor, y: wl.Tensor) -> None:
        forward.grad("x")(x, x, y)

    for outer in calls, derives:
        with pytest.raises(wl.KernelError, match="cannot call a backward kernel") as caught:
            wl.kernel(outer)(*arguments()[:2])
        assert caught.value.location.line == outer.__code__.co_firstlineno + 1


def test_gradients_by_position_may_be_tensors_without_data(backward):
    fakes = pytest.importorskip("torch._subclasses.fake_tensor", reason="needs PyTorch")
    with fakes.FakeTensorMode():
        given = [fakes.torch.empty(40) for _ in range(5)]
    bound = backward._bind(given, {})
    assert [id(x) for x in bound] == [id(x) for x in (*given[:3], None, *given[3:])]


@pytest.mark.gpu
def test_its_blocks_are_traced(backward):
    given = arguments(100_000)
    (launch,) = backward.compile(*given).trace(*given).kernels
    assert (launch.name, launch.blocks > 1) == ("cube_grad", True)
    assert_right(*given)
