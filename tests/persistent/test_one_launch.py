"""What the default schedule makes of a kernel with several parallel loops."""

import numpy as np

import warploom as wl


@wl.kernel
def greatest_square(x: wl.Tensor, squares: wl.Tensor, place: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        squares[i] = x[i] * x[i]
    n = wl.whole(x.shape[0])
    place[0] = wl.argmax(squares[n], n)


def test_blocks_that_would_only_wait_share_a_short_walk():
    x = np.random.default_rng(0).normal(size=70_000).astype(np.float32)
    arguments = x, np.empty_like(x), np.zeros(1, np.int64)
    kernel = greatest_square.with_schedule(wl.Schedule().persistent())
    built = kernel.compile(*arguments, target="sm_90a")
    assert "%parts" in built.stages["tile"]
    built.emulate(*arguments, stage="tile")
    assert arguments[2] == np.abs(x).argmax()
