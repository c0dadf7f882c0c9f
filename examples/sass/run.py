"""Assembles and runs the examples beside it on a Hopper GPU: `python run.py [NAME ...]`."""

import sys
from pathlib import Path

import numpy as np

from warploom import WarploomError, sass
from warploom.runtime.cubins import launch_cubin

PROBED = ("FADD", "FMUL", "HADD2", "VIADD")
CHAINED = ("MUFU.EX2", "POPC", "LDS")
STALLS, LINKS = 12, 32


def build(name: str) -> bytes:
    path = Path(__file__).with_name(f"{name}.sass")
    return sass.assemble(path.read_text(), file=str(path), hazards=name != "latency").cubin


def reverse() -> None:
    numbers = np.arange(1024, dtype=np.int32)
    out = np.zeros_like(numbers)
    launch_cubin(build("reverse"), "reverse", numbers, out, np.int32(7), grid=4, block=256)
    np.testing.assert_array_equal(out.reshape(4, 256), numbers.reshape(4, 256)[:, ::-1] + 7)
    print("reverse: right")


def powers() -> None:
    x, rounds = np.linspace(-1, 1, 64, dtype=np.float32), 3
    out = np.zeros_like(x)
    launch_cubin(build("powers"), "powers", x, out, np.int32(rounds), block=len(x))
    weights = np.array([1.0, -2.0, 0.5, 3.0, 0.25, -1.5, 4.0, 0.125])
    chosen = (np.arange(len(x))[:, None] + np.arange(rounds)) % 8
    np.testing.assert_allclose(out, (weights[chosen] * x[:, None] ** chosen).sum(1), atol=1e-5)
    print("powers: right")


def fetch() -> None:
    """CuPy makes the texture object."""
    import cupy
    from cupy.cuda import runtime, texture

    data, out = cupy.arange(32, dtype=cupy.float32) * 1.5, cupy.zeros(32, cupy.float32)
    channels = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    resource = texture.ResourceDescriptor(
        runtime.cudaResourceTypeLinear, arr=data, chDesc=channels, sizeInBytes=data.nbytes
    )
    handle = texture.TextureObject(resource, texture.TextureDescriptor())
    launch_cubin(build("fetch"), "fetch", np.uint64(handle.ptr), out)
    np.testing.assert_array_equal(out.get(), data.get())
    print("fetch: right")


def latency() -> None:
    """The second run is the one that counts, as the first waits for its instructions."""
    cubin, out = build("latency"), np.zeros(len(PROBED) * STALLS + len(CHAINED), np.int32)
    for _ in range(2):
        launch_cubin(cubin, "latency", out)
    probes, chains = np.split(out, [len(PROBED) * STALLS])
    for name, seen in zip(PROBED, probes.reshape(-1, STALLS), strict=True):
        longest_too_short = max(np.flatnonzero(seen == 0) + 1, default=0)
        print(f"{name}: {longest_too_short + 1} cycles")
    for name, cycles in zip(CHAINED, chains, strict=True):
        print(f"{name}: {cycles / LINKS:.0f} cycles")


if __name__ == "__main__":
    examples = {example.__name__: example for example in (reverse, powers, fetch, latency)}
    try:
        for chosen in sys.argv[1:] or ["reverse", "powers", "latency"]:
            examples[chosen]()
    except WarploomError as error:
        sys.exit(f"error: {error}")
