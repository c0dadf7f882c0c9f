"""A trace in detail as a log, as text and as pictures."""

import json
from dataclasses import replace

import numpy as np
import pytest

import warploom as wl
from tests.trace.samples import SITES, detailed
from warploom import trace
from warploom.scheduling import plots
from warploom.trace.logs import to_json
from warploom.trace.picture import picture_of


def test_a_log_keeps_the_detail_and_adds_nothing_else(tmp_path):
    trace.write_trace(made := detailed(), tmp_path / "log.json")
    read = trace.read_trace(tmp_path / "log.json")
    assert (read.kernels[0].detail.sites, read.overhead) == (SITES, 0.012)
    assert read.kernels[0].detail.spans.tolist() == made.kernels[0].detail.spans.tolist()
    document = json.loads(to_json(made))
    del document["times"][2]["detail"], document["warploom"]["overhead"]
    plain = replace(made.iterations[0], kernels=(replace(made.kernels[0], detail=None),))
    assert document == json.loads(to_json(replace(made, iterations=(plain,), overhead=None)))


@pytest.mark.parametrize(
    ("key", "place", "value", "message"),
    [
        ("span_blocks", 0, 2, "span_blocks must hold whole numbers from 0 to 1"),
        ("span_sites", 3, 6, "span_sites must hold whole numbers from 0 to 5"),
        ("span_depths", 1, 2, "span_depths must be 0 for roles alone"),
        ("span_sites", 0, 1, "span_depths must be 0 for roles alone"),
        ("span_times", 0, "soon", r"span_times\[0\] must be a number"),
        ("sites", 0, {"kind": "nap"}, r"sites\[0\].kind must be role or loop"),
    ],
)
def test_damaged_detail_is_refused_at_its_place(tmp_path, key, place, value, message):
    document = json.loads(to_json(detailed()))
    document["times"][2]["detail"][key][place] = value
    (tmp_path / "log.json").write_text(json.dumps(document))
    with pytest.raises(wl.ArgumentError, match=message):
        trace.read_trace(tmp_path / "log.json")


def test_the_summary_adds_up_each_site_within_those_above_it():
    assert trace.describe(detailed()).split("\n") == [
        "k: us in a block, over 2 blocks",
        "     mean    least     most  share  waits   spans",
        "    10.00    10.00    10.00 100.0%    30%     1.0  compute",
        "     4.00     4.00     4.00  40.0%    25%     1.0    line 4: tiles",
        "     1.00     1.00     1.00  10.0%            1.0      norm.py:9: waits for a load of w",
        "     2.00     2.00     2.00  20.0%            1.0    line 6: waits for x, from line 4",
        "     3.00     3.00     3.00  30.0%     0%     1.0    line 6: tiles",
        "     5.00     5.00     5.00 100.0%     0%     1.0  load",
        "recording changed the call's time by +1.2%",
    ]


def test_a_sum_takes_its_share_of_its_loops_height_and_the_rest_is_filled():
    rows, activities, boxes, _ = picture_of(detailed().kernels, blocks=[0])
    assert rows == [("compute", "block 0"), ("load", "block 0")]
    found = {
        (row, activities[activity].label, *np.round([start * 1e6, end * 1e6, *shares], 6))
        for row, activity, _, _, start, end, *shares in boxes.tolist()
    }
    assert found == {
        (0, "line 4: tiles", 0, 4, 0, 0.75),
        (0, "norm.py:9: waits for a load of w", 0, 4, 0.75, 0.25),
        (0, "line 6: waits for x, from line 4", 4, 6, 0, 1),
        (0, "other work", 6, 7, 0, 1),
        (0, "line 6: tiles", 7, 10, 0, 1),
        (1, "other work", 0, 5, 0, 1),
    }
    assert len({colour for _, colour in activities}) == len(activities)


def test_many_blocks_take_turns_in_the_rows_of_their_sms():
    rows, _, boxes, _ = picture_of(detailed(blocks=600).kernels)
    assert rows == [(role, f"SM {n // 5}") for role in ("compute", "load") for n in range(10)]
    last = boxes[boxes["row"] == 19]
    assert (last["start"][1:] >= last["end"][:-1]).all()


def test_the_figure_shows_only_the_time_and_the_blocks_that_are_asked_for():
    svg = plots.draw(plots.Scene([detailed()]), "detail", "svg", start=5.5e-6, blocks=[1]).decode()
    wanted = "block 0", "block 1", "line 4: tiles", "line 6: tiles"
    assert [text in svg for text in wanted] == [False, True, False, True]


def test_perfetto_gets_a_track_of_nested_slices_for_each_role():
    events = json.loads(plots.to_perfetto(plots.Scene([detailed()]), blocks=[1]))["traceEvents"]
    names = {x["tid"]: x["args"]["name"] for x in events if x["name"] == "thread_name"}
    assert [(names[x["tid"]], x["name"], x["ts"], x["dur"]) for x in events if "cat" in x] == [
        ("place 00: compute", "compute", 1, 10),
        ("place 00: compute", "line 4: tiles", 1, 4),
        ("place 00: compute", "norm.py:9: waits for a load of w (in all)", 1, 1),
        ("place 00: compute", "line 6: waits for x, from line 4", 5, 2),
        ("place 00: compute", "line 6: tiles", 8, 3),
        ("place 00: load", "load", 1, 5),
    ]
