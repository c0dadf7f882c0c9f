"""Wrong arguments are refused by name, before any pass runs."""

import numpy as np
import pytest

import warploom as wl

from ..runtime.stand_in import TorchTensor, install_frameworks
from . import examples

pytestmark = pytest.mark.usefixtures("emulated")
X, Y = np.ones(8, np.float32), np.zeros(8, np.float32)
STRIDE_ZERO = np.lib.stride_tricks.as_strided(Y, (8,), (0,))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X, Y), {}, r"affine\(x, y, scale, shift, bias\) got no value for scale"),
        ((X, Y, 1, 2, 3, 4), {}, "takes 5 arguments, but got 6"),
        ((X, Y, 1), {"y": Y}, "got two values for y"),
        ((X, Y, 1), {"z": Y}, "has no parameter z"),
        ((1.0, Y, 1), {}, "x must be an array, not float"),
        ((X, Y, X), {}, "scale must be a float, not ndarray"),
        ((X, Y, "1"), {}, "scale must be a float, not str"),
        ((X, Y, 10**400), {}, "scale does not fit float64"),
        ((X, Y, 1, 2.0), {}, "shift must be an int, not float"),
        ((X, Y, 1, 2**63), {}, "shift does not fit int64"),
        ((X, Y, 1), {"bias": [1]}, "bias is a Const and must be hashable"),
        ((X.astype(complex), Y, 1), {}, "x has the unsupported dtype complex128"),
        ((X, np.frombuffer(bytes(32), np.float32), 1), {}, "writes to y, which is read-only"),
        ((X, STRIDE_ZERO, 1), {}, "writes to y, whose own elements overlap"),
        ((X, Y[:7], 1), {}, r"y.shape\[0\] is 7, .* x.shape\[0\], which is 8"),
        ((X, wl.spec(8, "float32"), 1), {}, "y is a spec"),
    ],
)
def test_a_wrong_call(steps, args, kwargs, message):
    with pytest.raises(wl.ArgumentError, match=message):
        wl.kernel(examples.affine)(*args, **kwargs)
    assert set(steps) <= {"trace"}


def test_host_and_device_arrays_do_not_mix(monkeypatch):
    install_frameworks(monkeypatch)
    with pytest.raises(wl.ArgumentError, match="a is on GPU 0, but c is on the host"):
        wl.kernel(examples.add)(TorchTensor(X), TorchTensor(X), Y)


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((2, -1), "int8", "a size below 0"),
        ((2.0,), "int8", "not made of integers"),
        ((2,), "float128x", "unsupported dtype float128x"),
        ((2,), None, "unsupported dtype None"),
    ],
)
def test_a_wrong_spec(shape, dtype, message):
    with pytest.raises(wl.ArgumentError, match=message):
        wl.spec(shape, dtype)


def test_a_schedule_leaves_the_kernel_and_its_companions_as_they_were():
    kernel = wl.kernel(examples.reverse)
    assert kernel.make_inputs is None and kernel.compute_reference is None
    assert kernel.inputs(np.zeros) is np.zeros and kernel.reference(np.flip) is np.flip
    other = kernel.with_schedule(examples.FIXED)
    assert (other.make_inputs, other.compute_reference) == (np.zeros, np.flip)
    assert (kernel.schedule, other.schedule) == (wl.Schedule(), examples.FIXED)
    assert (other.function, other.__doc__) == (examples.reverse, examples.reverse.__doc__)
    with pytest.raises(wl.ScheduleError, match="takes a Schedule, not dict"):
        kernel.with_schedule({"warps": 4})
