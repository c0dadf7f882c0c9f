"""Random numbers are Philox's, whatever the schedule, and a thread shares out each block."""

import math
import re

import numpy as np
import pytest

import warploom as wl
from warploom.ir import philox

PUBLISHED = [
    ([0] * 4, [0] * 2, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ([2**32 - 1] * 4, [2**32 - 1] * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]
"""Counters, keys and results, from the known-answer tests of Random123."""
SEED = -0x0123456789ABCDEF
SCHEDULES = [
    wl.Schedule(),
    wl.Schedule().tile(m=2, n=512).warps(1),
    wl.Schedule().tile(m=1, n=64).warps(1),
    wl.Schedule().tile(m=3, n=5),
]


def block(counter, key):
    words = philox.block(np.uint32(counter)[:, None], np.uint32(key)[:, None], philox.multiply)
    return [word.item() for word in words]


def expected_bits(seed, indices):
    def halves(number):
        return [number % 2**32, (number >> 32) % 2**32]

    return [block([*halves(i // 4), 0, 0], halves(seed))[i % 4] for i in indices]


@wl.kernel
def draw(bits: wl.Tensor, seeds: wl.Tensor, offset: int, width: int) -> None:
    for m, n in wl.parallel(*bits.shape):
        bits[m, n] = wl.random_bits(seeds[0], offset + m * width + n)


@wl.kernel
def distribute(out: wl.Tensor, seed: int, bound: float) -> None:
    for i in wl.parallel(out.shape[1]):
        u = wl.random(seed, i)
        found = u, wl.random_normal(seed, i), u < bound, u <= bound, u > bound, u >= bound
        for row, tile in enumerate(found):
            out[row, i] = tile


@pytest.mark.parametrize(("counter", "key", "words"), PUBLISHED)
def test_the_published_vectors(counter, key, words):
    assert block(counter, key) == [int(word, 16) for word in words.split()]


def check_bits(run):
    for offset, width in (0, 48), (2**34 - 7, 49), (-30, 50):
        bits, seeds = np.zeros((4, 48), np.uint32), np.array([SEED])
        run(bits, seeds, offset, width)
        indices = offset + np.arange(4)[:, None] * width + np.arange(48)
        assert bits.ravel().tolist() == expected_bits(SEED, indices.ravel().tolist())


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_every_schedule_gives_the_same_bits(schedule):
    check_bits(lambda *given: draw.with_schedule(schedule).compile(*given).emulate(*given))


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_the_gpu_gives_the_same_bits(schedule):
    check_bits(draw.with_schedule(schedule))


def check_distributions(run):
    bits = philox.random_bits(np.int64(7), np.arange(4096))
    uniform = (bits >> 8) / 2**24
    for bound in uniform[5], uniform.min() + 2**-26, 0.0, 1.0, -math.inf, 1e30, math.nan:
        out = np.zeros((6, 4096), np.float32)
        run(out, 7, float(bound))
        assert (out[0] == uniform).all()
        sides = uniform < bound, uniform <= bound, uniform > bound, uniform >= bound
        assert (out[2:] == sides).all()
    shares = [math.erfc(-z / math.sqrt(2)) / 2 for z in out[1].tolist()]
    np.testing.assert_allclose(shares, (bits + 0.5) / 2**32, 2e-5)


@pytest.mark.parametrize("target", ["sm_90a", "gfx90a"])
def test_the_distributions_and_comparisons_with_them(target):
    built = distribute.compile(wl.spec((6, 4096), "float32"), 7, 0.5, target=target)
    assert built.binary
    check_distributions(built.emulate)


@pytest.mark.gpu
def test_the_distributions_on_the_gpu():
    check_distributions(distribute)


def test_four_neighbours_share_one_block():
    kernel = draw.with_schedule(wl.Schedule().tile(m=1, n=256).warps(1))
    built = kernel.compile(wl.spec((4, 256), "uint32"), wl.spec(1, "int64"), 1, 3, target="sm_90a")
    products = len(re.findall(r"mul\.(?:wide|lo|hi)\.[us]\d+", built.stages["ptx"]))
    # Eight elements take two blocks of 20 products, and two more where they are not aligned.
    assert 2 * 18 <= products <= 4 * 20 + 4


def test_seeds_and_indices_of_any_integer_dtype(run):
    def kernel(out: wl.Tensor, seeds: wl.Tensor):
        for i in wl.parallel(2):
            out[0, i] = wl.random_bits(seeds[i], 5)
            out[1, i] = wl.random_bits(2**64 - 1, i.astype(wl.uint64) + 2**63)

    out = np.zeros((2, 2), np.uint32)
    run(kernel, out, np.int8([3, -1]))
    assert out[0].tolist() == expected_bits(3, [5]) + expected_bits(-1, [5])
    assert out[1].tolist() == expected_bits(-1, [2**63, 2**63 + 1])


def test_a_float_is_no_seed(traced):
    def kernel(out: wl.Tensor):
        out[0] = wl.random(0.5, 0)

    with pytest.raises(wl.KernelError, match="the seed must be an integer"):
        traced(kernel, np.zeros(1))
