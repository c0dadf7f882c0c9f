"""`wl.inline_ptx` runs its text on NVIDIA's chips, and its meaning everywhere else."""

from importlib.util import find_spec

import numpy as np
import pytest

import warploom as wl

COUNT_AND_ADD = """
    .reg .b32 ones;  // "declared" once for each element
    popc.b32 ones, $1;
    add.s32 $0, ones, %2
"""


def count_and_add(x, y):
    return sum((x >> bit) & 1 for bit in range(32)) + y


@wl.kernel
def count_ones(x: wl.Tensor, y: wl.Tensor, out: wl.Tensor) -> None:
    for m, n in wl.parallel(*out.shape):
        out[m, n] = wl.inline_ptx(COUNT_AND_ADD, x[n], y[m], dtype=wl.int32, meaning=count_and_add)


def check(run):
    x, y = np.arange(-20, 20, dtype=np.int32) * 12345, np.int32([0, 100, 200])
    out = np.zeros((3, 40), np.int32)
    run(x, y, out)
    np.testing.assert_array_equal(out, count_and_add(x, y[:, None]))


@pytest.mark.parametrize(
    ("target", "via"), [("sm_90a", "llvm"), ("sm_80", "mlir"), ("gfx942", "llvm")]
)
def test_the_text_is_used_only_where_ptx_runs(target, via):
    if via == "mlir" and not find_spec("mlir"):
        pytest.skip("needs the mlir extra")

    def run(*arguments):
        built = count_ones.compile(*arguments, target=target, via=via)
        built.emulate(*arguments)
        assert built.binary
        assert ("popc.b32 ones" in built.stages["llvm"]) == target.startswith("sm")

    check(run)


@pytest.mark.gpu
def test_the_text_runs_on_the_gpu():
    check(count_ones)


def test_the_host_computes_the_meaning():
    @wl.kernel
    def kernel(out: wl.Tensor, x: float):
        half = wl.inline_ptx("mul.f32 $0, $1, 0.5", x, dtype=wl.float32, meaning=lambda x: x / 2)
        for i in wl.parallel(out.shape[0]):
            out[i] = half

    out = np.zeros(3)
    kernel.compile(out, 3.0).emulate(out, 5.0)
    assert out.tolist() == [2.5] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'mov.b32 $0, $2', x[i], dtype=wl.float32, meaning=abs", r"uses \$2"),
        ("'trap', x[i], dtype=wl.float32, meaning=abs", r"does not set \$0"),
        ("'mov.b32 $0, $1', x[i], dtype=wl.float32", "meaning"),
        ("'mov.b32 $0, $1', x[i], dtype=wl.int8, meaning=abs", "no registers for int8"),
        ("'mov.b32 $0, 0', dtype=wl.float32, meaning=lambda: x[i]", "axis that the operands lack"),
        ("'frob.b32 $0, $1', x[i], dtype=wl.float32, meaning=abs", "frob"),
        ("'add.f64 $0, $1, $1', x[i], dtype=wl.float32, meaning=abs", "mismatch"),
    ],
)
def test_a_mistake_is_refused_at_its_line(define, arguments, message):
    lines = "def kernel(x: wl.Tensor):", " for i in wl.parallel(9):"
    kernel = wl.kernel(
        define("\n".join([*lines, f"  x[i] = wl.inline_ptx({arguments})"]))["kernel"]
    )
    with pytest.raises(wl.KernelError, match=message) as caught:
        assert kernel.compile(wl.spec(9, "float32"), target="sm_90a").binary
    assert caught.value.location.line == 3
