"""The schedules that the IR suggests, and what the model prunes."""

from math import inf

import warploom as wl
from warploom import passes
from warploom.bench.own import count_operations
from warploom.jit.arguments import Call
from warploom.jit.tuning.search import _Frontier
from warploom.jit.tuning.space import Space
from warploom.jit.tuning.store import Trial
from warploom.kernels.catalog import KERNELS
from warploom.targets import get_target

from ..persistent.test_queues import tree

ANY = wl.Schedule()
CUBE = [(4096, 4096)] * 3


def traced(kernel, shapes, *others, schedule=ANY, target="sm_90a"):
    source = KERNELS.get(kernel, kernel)._source
    call = Call(source.parameters, [*(wl.spec(x, "bfloat16") for x in shapes), *others], specs=True)
    return source.variant(call).traced.program, passes.Context(
        get_target(target), schedule, call.sizes
    )


def test_every_choice_of_a_product_is_varied():
    space = Space(*traced("gemm", [(256, 8192), (8192, 512), (256, 512)]))
    said = " ".join(map(str, space.neighbours(ANY)))
    verbs = ("tile", "warps", "stages", "cluster", "persistent", "band", "split", "stream_k")
    assert [verb for verb in verbs if f".{verb}(" not in said] == []


def test_dynamic_tiles_and_stream_k_are_reached_from_choices_that_bar_them():
    space = Space(*traced("gemm", [(1536, 8192), (8192, 3072), (1536, 3072)]))
    tiles = ANY.tile(m=128, n=256)
    start = tiles.cluster(m=2).persistent(False)
    texts = [space.text(x) or "" for x in space.neighbours(start)]
    assert any("dynamic=true" in text for text in texts)
    assert any("streamed=k" in text for text in texts)
    assert space.cost(tiles.stream_k()) < 0.8 * space.cost(tiles)
    assert any(x.splits and space.text(x) for x in space.neighbours(tiles.stream_k()))


def test_several_loops_are_tried_as_one_launch():
    @wl.kernel
    def there_and_back(x: wl.Tensor, y: wl.Tensor):
        for i in wl.parallel(x.shape[0]):
            y[i] = x[i + 1]
        for i in wl.parallel(x.shape[0]):
            x[i] = y[i + 1]

    space = Space(*traced(there_and_back, [(4096,)] * 2))
    assert any("cooperative=true" in (space.text(x) or "") for x in space.neighbours(ANY))


def test_a_queue_has_a_space():
    space = Space(*traced(tree, [(4096,)], 4096))
    texts = {space.text(x) for x in (*space.seeds(), *space.neighbours(ANY))}
    assert len(texts - {None}) > 4


def test_the_users_choices_stay():
    given = ANY.tile(m=128).stages(3)
    space = Space(*traced("gemm", CUBE, schedule=given))
    found = [*space.seeds(), *space.neighbours(given)]
    assert len(found) > 10
    assert {(dict(x.tiles)["m"], x.stage_count) for x in found} == {(128, 3)}


def test_what_cannot_fit_or_is_hopeless_is_pruned():
    hopper, ampere = (Space(*traced("gemm", CUBE, target=x)) for x in ("sm_90a", "sm_86"))
    deep = ANY.tile(m=128, n=128, k=64).stages(6)
    assert hopper.cost(deep) < ampere.cost(deep) == inf
    assert hopper.cost(ANY.tile(m=256, n=256).warps(4)) == inf
    assert hopper.cost(ANY.tile(m=16, n=16)) == inf
    assert not any(x.clusters and x.clusters[0][1] > 1 for x in ampere.neighbours(ANY))


def test_a_tiling_that_failed_waits_for_all_that_look_better():
    space = Space(*traced("gemm", CUBE))
    frontier, failed = _Frontier(space, []), space.tiling(ANY.tile(k=128))
    tried = []
    for _ in range(55):
        schedule, _ = frontier.pop()
        tried.append(tiling := space.tiling(schedule))
        speedup = None if tiling == failed else 1.0 if tiling == tried[0] else 0.9
        frontier.learn(Trial(schedule, "ok" if speedup else "refused", speedup, speedup))
    assert tried.count(failed) == 1
    assert tried.count(tried[0]) > 10


def test_batch_and_whole_axes_get_no_tiles():
    space = Space(*traced("attention", [(2, 8, 1024, 64)] * 4, 1.0, False))
    assert {axis for x in space.neighbours(ANY) for axis, _ in x.tiles} == {"m", "n"}


def test_operations_are_counted_from_the_ir_where_they_can_be():
    assert count_operations(*traced("gemm", CUBE))[0] == 2 * 4096**3
    assert count_operations(*traced("vecadd", [(1000,)] * 3)) == (0, 1000)
    assert count_operations(*traced("scan", [(100_000,)] * 2))[1] >= 2 * 100_000
