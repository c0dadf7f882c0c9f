"""What the default schedule makes of a kernel with several parallel loops."""

import numpy as np
import pytest

import warploom as wl
from warploom import passes
from warploom.errors import LimitError
from warploom.ir import ops
from warploom.jit.tuning.space import Space, loop_infos, prepare
from warploom.passes.layout import allocate_shared

from ..passes.harness import traced

ANY = wl.Schedule()


def layers(x, weights, extra):
    y, d = wl.temporary(x.shape, x.dtype), wl.whole(x.shape[0])
    for layer in range(weights.shape[0]):
        for a in wl.parallel(x.shape[0]):
            y[a] = wl.sum(weights[layer, a, d] * x[d], d)
        for i in wl.parallel(x.shape[0]):
            x[i] = y[x.shape[0] - 1 - i]
            extra(y[i])


@wl.kernel
def deep(x: wl.Tensor, weights: wl.Tensor) -> None:
    layers(x, weights, lambda y: None)


@wl.kernel
def printing(x: wl.Tensor, weights: wl.Tensor) -> None:
    layers(x, weights, lambda y: print(y))


@wl.kernel
def checked(x: wl.Tensor, weights: wl.Tensor) -> None:
    assert weights.shape[0] < 100
    deep(x, weights)


@wl.kernel
def then_counts(x: wl.Tensor, weights: wl.Tensor, labels: wl.Tensor, counts: wl.Tensor) -> None:
    deep(x, weights)
    for n in wl.parallel(labels.shape[0]):
        counts[labels[n]] += 1


@wl.kernel
def products(x: wl.Tensor, weights: wl.Tensor) -> None:
    for layer in range(weights.shape[0]):
        for m, n in wl.parallel(x.shape[1], x.shape[2]):
            acc = wl.zeros((m, n))
            for k in wl.serial(x.shape[2]):
                acc += wl.dot(x[layer, m, k], weights[layer, n, k], k)
            x[layer + 1, m, n] = acc


def vectors(count=8, width=2048):
    return wl.spec((width,), "float32"), wl.spec((count, width, width), "bfloat16")


def matrices(rows):
    return wl.spec((9, rows, 2048), "bfloat16"), vectors()[1]


def labels(count):
    return wl.spec((count,), "int32"), wl.spec((256,), "int32")


@pytest.mark.parametrize(
    ("kernel", "arguments", "options", "remark"),
    [
        (deep, vectors(), {}, "are one launch, as their loads then run ahead"),
        (checked, vectors(), {}, "are one launch"),
        (products, matrices(16), {}, "for too little more of the time"),
        (then_counts, (*vectors(), *labels(2**26)), {}, "one by one"),
        (products, matrices(4096), {}, "for too little more of the time"),
        (deep, vectors(count=2), {}, "too few of their loads could run ahead"),
        (deep, vectors(width=256), {}, "too few of their loads could run ahead"),
        (deep, vectors(width=2047), {}, "too few of their loads could run ahead"),
        (printing, vectors(), {}, "prints or asserts"),
        (deep, vectors(), {"target": "sm_80"}, "sm_80 has no TMA"),
        (deep, vectors(), {"target": "gfx942"}, "gfx942 has no TMA"),
        (deep, vectors(), {"schedule": ANY.persistent(False)}, ""),
        (deep, vectors(), {"schedule": ANY.warps(4)}, ""),
    ],
)
def test_one_launch_is_for_a_clear_gain(kernel, arguments, options, remark):
    (program, context), remarks = traced(kernel, *arguments, **options), []
    context = passes.Context(context.target, context.schedule, context.sizes, remarks.append)
    passes.run(program, context, passes.PREPARE + passes.CHOOSE)
    forms = {loop.cooperative for loop in program.body.find(ops.Parallel)}
    assert forms == {"are one launch" in remark}
    assert [remark in x.text for x in remarks if "parallel loops" in x.text] == [True] * bool(
        remark
    )


def test_several_launches_stand_in_for_one_that_does_not_fit(monkeypatch):
    place = allocate_shared.allocate_shared

    def with_no_room_for_one(program, context):
        if any(launch.cooperative for launch in program.body.find(ops.Launch)):
            raise LimitError("no room")
        place(program, context)

    monkeypatch.setattr(allocate_shared, "allocate_shared", with_no_room_for_one)
    kernel = wl.kernel(deep.function)
    built = kernel.compile(*vectors(), target="sm_90a")
    assert len(built.launches) == 2
    assert any("one by one, as one is refused: no room" in x.text for x in built.remarks)
    with pytest.raises(LimitError, match="no room"):
        kernel.with_schedule(ANY.persistent()).compile(*vectors(), target="sm_90a")


@pytest.mark.parametrize(("count", "is_one"), [(8, True), (2, False)])
def test_tune_tries_the_other_form_first_and_varies_the_defaults_own(count, is_one):
    space = Space(*traced(deep, *vectors(count)))
    other, *seeds = space.seeds()
    assert other == ANY.persistent(not is_one)
    assert {space.forecast(x).is_one_launch for x in (*seeds, space.pinned(ANY))} == {is_one}


@pytest.mark.gpu
def test_the_defaults_one_launch_gives_the_results_of_several():
    random = np.random.default_rng(0)
    weights = random.standard_normal((8, 2048, 2048), np.float32) / 2048**0.5
    one, several = np.tile(weights[0, 0], (2, 1))
    assert len(deep.compile(one, weights).launches) == 1 or not wl.runtime.get_device(0).target.tma
    deep(one, weights)
    deep.with_schedule(ANY.persistent(False))(several, weights)
    np.testing.assert_allclose(one, several, atol=1e-6)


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


@wl.kernel
def sum_so_far(x: wl.Tensor, length: wl.Tensor, total: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        x[i] *= 2
    running = 0.0
    for n in wl.serial(length[0]):
        running += wl.dot(x[n], x[n], n)
    total[0] = running


@pytest.mark.parametrize(
    ("capacity", "parts", "guess"), [(100, 1, 100), (100, 4, 25), (9999, 4, 1024)]
)
def test_a_length_from_memory_is_taken_to_be_within_its_tensor(capacity, parts, guess):
    specs = wl.spec((capacity,), "float32"), wl.spec((1,), "int32"), wl.spec((1,), "float32")
    program, context = traced(sum_so_far, *specs, schedule=ANY.persistent().split(n=parts))
    infos = loop_infos(prepare(program, context), context)
    assert [info.extents["n"] for info in infos if "n" in info.serial] == [guess]
