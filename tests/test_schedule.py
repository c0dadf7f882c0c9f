"""`Schedule` as a value: its verbs, its text forms and its refusals."""

import dataclasses
import json

import numpy as np
import pytest

from warploom import Schedule, ScheduleError

FULL = Schedule().tile(m=128, n=176, k=64).warps(8).stages(4).cluster(m=2).persistent().band(8)


def test_verbs_give_new_values_in_which_order_does_not_matter():
    base = Schedule().tile(n=2, m=1)
    assert base.tile(m=3).tiles == (("m", 3), ("n", 2))
    assert base.tiles == (("m", 1), ("n", 2))
    assert len({base.warps(4), Schedule().warps(4).tile(m=1).tile(n=np.int64(2))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        base.warp_count = 4


@pytest.mark.parametrize(
    "schedule",
    [
        *(Schedule(), Schedule().persistent(False).warps(1), FULL),
        *(
            FULL.persistent(dynamic=True),
            Schedule().stream_k(),
            FULL.stream_k(False),
            FULL.teams(2),
        ),
    ],
)
def test_json_and_repr_give_the_schedule_back(schedule):
    assert Schedule.from_json(schedule.to_json()) == schedule
    assert eval(repr(schedule)) == schedule


def test_the_json_form():
    assert json.loads(FULL.to_json()) == {
        "version": 1,
        "tile": {"k": 64, "m": 128, "n": 176},
        "warps": 8,
        "stages": 4,
        "cluster": {"m": 2},
        "persistent": True,
        "band": 8,
    }


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: s.tile(m=0), "m in tile must be a positive integer, not 0"),
        (lambda s: s.tile(m=1.5), "not 1.5"),
        (lambda s: s.tile(m=True), "not True"),
        (lambda s: s.cluster(m=-2), "m in cluster"),
        (lambda s: s.warps(33), "from 1 to 32"),
        (lambda s: s.teams(5), "from 1 to 4"),
        (lambda s: s.stages(0), "stages must be"),
        (lambda s: s.band("8"), "band must be"),
        (lambda s: s.persistent(1), "True or False"),
        (lambda s: s.stream_k("k"), "True or False"),
        (lambda s: s.persistent(False, dynamic=True), "only persistent blocks"),
    ],
)
def test_bad_values(make, message):
    with pytest.raises(ScheduleError, match=message):
        make(Schedule())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not JSON: .*column 2"),
        ("[]", "must be a JSON object"),
        ('{"warps": 4}', "with a version"),
        ('{"version": 2}', "has version 2"),
        ('{"version": 1, "wraps": 4}', "no key 'wraps'"),
        ('{"version": 1, "tile": [128]}', "must map axes to sizes"),
        ('{"version": 1, "tile": {"a b": 1}}', "cannot be an axis"),
        ('{"version": 1, "warps": [4]}', "warps must be"),
        ("[" * 30_000 + "]" * 30_000, "nests too deeply|must be a JSON object"),
        (" " * 70_000, "the limit is 65,536"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_json(text, message):
    with pytest.raises(ScheduleError, match=message):
        Schedule.from_json(text)


def test_a_count_too_large_for_a_blocks_arithmetic_is_refused():
    with pytest.raises(ScheduleError, match="at most 1,073,741,824"):
        Schedule().tile(m=2**70)
