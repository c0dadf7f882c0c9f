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

ANY = wl.Schedule()
CUBE = [(4096, 4096)] * 3


def traced(name, shapes, *others, schedule=ANY, target="sm_90a"):
    source = KERNELS[name]._source
    call = Call(source.parameters, [*(wl.spec(x, "bfloat16") for x in shapes), *others], specs=True)
    return source.variant(call).traced.program, passes.Context(
        get_target(target), schedule, call.sizes
    )


def test_every_choice_of_a_product_is_varied():
    space = Space(*traced("gemm", [(256, 8192), (8192, 512), (256, 512)]))
    said = " ".join(map(str, space.neighbours(ANY)))
    verbs = ("tile", "warps", "stages", "cluster", "persistent", "band", "split")
    assert [verb for verb in verbs if f".{verb}(" not in said] == []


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
    frontier, failed = _Frontier(space, []), space.tiling(ANY.tile(k=32))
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
    assert count_operations(*traced("scan", [(100_000,)] * 2, 8192)) == (0, 0)
