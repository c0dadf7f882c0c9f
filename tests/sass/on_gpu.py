"""One changed cubin beside its original, on the GPU. `test_gpu.py` runs each in its own process.

Usage: on_gpu.py nops|refill|mixed SEED, or with KERNEL DTYPE [SIZES] in place of SEED.
"""

import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tools.sass_tables import corpus, cuda_kernels
from warploom import sass
from warploom.cli.subject import load_subject
from warploom.runtime import get_device
from warploom.runtime.cubins import launch_cubin
from warploom.runtime.cuda import CudaDevice

DRAWN_KERNELS = 12


def with_moves(source: str) -> str:
    """Adds moves without control codes, but for those that the checker says cannot be made safe."""
    lines = re.sub(r"((?:\}\n[^{]*\{[^}]*){7}\})$", r"\1\nMOV R0, R0", source, flags=re.M).split(
        "\n"
    )
    for warning in sass.assemble("\n".join(lines)).warnings:
        if lines[warning.location.line - 1] == "MOV R0, R0":
            lines[warning.location.line - 1] = ""
    return "\n".join(lines)


def changed(cubin: bytes, change: str) -> bytes:
    source = sass.disassemble(cubin, controls=change != "refill")
    if change == "nops":
        source = re.sub(r"\}$", "}\n    NOP", source, flags=re.MULTILINE)
    if change == "mixed":
        source = with_moves(source)
    built = sass.assemble(source)
    assert not [warning for warning in built.warnings if warning.location.line], built.warnings
    before = sass.read_cubin(cubin)[1]
    assert all(old.code != new.code for old, new in zip(before, built.kernels, strict=True))
    return built.cubin


def library(change: str, name: str, dtype: str, shape: str = "") -> None:
    def run() -> list[np.ndarray]:
        subject = load_subject(name, shape, dtype, None)
        subject.kernel.compile(*subject.arguments)(*subject.arguments)
        return [each.astype(np.float64) for each in subject.arguments if hasattr(each, "shape")]

    def load_changed(device, image, *rest):
        loaded.append(image)
        return load(device, changed(image, change), *rest)

    expected, loaded, load = run(), [], CudaDevice.load
    CudaDevice.load = load_changed
    for got, wanted in zip(run(), expected, strict=True):
        # The order of a scan's sums depends on which blocks have finished.
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-2 * (name == "scan"))
    assert loaded


def drawn(change: str, seed: str) -> None:
    with TemporaryDirectory() as directory:
        target = get_device().target.name
        cubin = corpus.cuda_module(Path(directory), target, int(seed), DRAWN_KERNELS)
    images, threads = (cubin, changed(cubin, change)), cuda_kernels.THREADS
    inputs = np.random.default_rng(0).integers(0, 2**32, cuda_kernels.INPUTS, np.uint32)
    for kernel in sass.read_cubin(cubin)[1]:
        results = np.zeros((2, 4 * threads * cuda_kernels.OUTPUTS), np.uint32)
        for image, out in zip(images, results, strict=True):
            arguments = inputs, out, np.int32(5), np.float32(0.75)
            launch_cubin(image, kernel.name, *arguments, grid=4, block=threads)
        assert results[0].any()
        np.testing.assert_array_equal(*results, kernel.name)


if __name__ == "__main__":
    (drawn if sys.argv[2].isdigit() else library)(*sys.argv[1:])
