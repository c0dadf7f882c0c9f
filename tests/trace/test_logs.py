import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from warploom import trace
from warploom.errors import ArgumentError
from warploom.trace.logs import read_traces, to_json

ORIGINAL = Path(__file__).with_name("original")
LOG = ORIGINAL / "priority_1_0.json"


def launch(starts, ends, sms, resident=0):
    arrays = np.array(starts, float), np.array(ends, float), np.array(sms)
    kernel = trace.KernelRun("k", 64, 0, (0, 0, 0), *arrays, resident=resident)
    return trace.Trace("s", "b", 4, (trace.Iteration((0, 0), (0, 1), (1, 1), (kernel,)),))


def test_a_directory_of_the_originals_logs_is_read_without_its_configuration():
    first, second = read_traces([ORIGINAL]).values()
    assert (first.title, first.multiprocessors, second.release_time) == ("K0", 132, 0.023)
    (kernel,) = first.kernels
    assert (kernel.blocks, kernel.threads, kernel.sms[0]) == (40, 1024, 128)
    assert kernel.ends - kernel.starts == pytest.approx(0.11, abs=1e-5)


def test_a_log_is_written_with_the_originals_keys_in_their_order():
    theirs, ours = json.loads(LOG.read_text()), json.loads(to_json(trace.read_trace(LOG)))
    assert ours.pop("warploom")["version"] == 1
    assert json.dumps(ours) == json.dumps(theirs)


def test_additions_and_any_text_survive_a_file(tmp_path):
    additions = {"simulated": True, "start_time": 0.5, "clock_error": 3e-6, "stopped": "why"}
    written = replace(launch([0], [1], [3], 8), label='größe "\\\n</script>', **additions)
    trace.write_trace(written, tmp_path / "a b.json")
    read = trace.read_trace(tmp_path / "a b.json")
    assert replace(read, iterations=()) == replace(written, iterations=())
    assert read.kernels[0].resident == 8


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_logs_saved_on_windows_are_read(tmp_path, encoding):
    (tmp_path / "log.json").write_bytes(LOG.read_text().replace("\n", "\r\n").encode(encoding))
    assert trace.read_trace(tmp_path / "log.json").kernels[0].blocks == 40


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"block_count": 40', '"block_count": 41', r"times\[2\].block_times must be .* 82 numbers"),
        ("[128,", "[-1,", r"times\[2\].block_smids must hold whole numbers"),
        ("[0.841576050,", "[NaN,", r"block_times\[0\] must be a number"),
        ("[0.841576050,", '["1",', r"block_times\[0\] must be a number"),
        ('"times"', '"tim"', "is not a log"),
        ('"PID"', '"warploom": {"version": 2}, "PID"', "has version 2"),
        ('"PID": 950,', '"PID": 950', r"log.json:9:1: this is not valid JSON"),
        ("950", "[" * 100_000, "nested deeper than the limit of 64"),
        ("950", "9" * 5000, "too many digits"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_log_is_refused_with_the_place(tmp_path, old, new, message):
    assert old in LOG.read_text()
    (tmp_path / "log.json").write_text(LOG.read_text().replace(old, new, 1))
    with pytest.raises(ArgumentError, match=message):
        trace.read_trace(tmp_path / "log.json")


def test_waves_tail_and_idle_share():
    # SM 0 runs two blocks in turn, SM 1 two side by side, and SMs 2 and 3 nothing.
    blocks = [0, 2, 0, 0.5], [2, 4, 1, 1], [0, 0, 1, 1]
    (summary,) = trace.summarise(launch(*blocks))
    assert summary == trace.Summary("k", 4, 2, 4.0, 0.5, 3.0, 1 - 5 / 16)
    assert trace.summarise(launch(*blocks, resident=16))[0].waves == 0.25
