"""Running scenarios. Times are checked only for their order, which no slow machine can change."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from warploom import trace
from warploom.errors import DeviceError, LimitError, NoDeviceError, WarploomError
from warploom.ir import ops
from warploom.ir.rewrite import parameters
from warploom.kernels.catalog import KERNELS
from warploom.scheduling.running import conductor, kernels
from warploom.scheduling.running.clock import Alignment, to_host
from warploom.trace.logs import read_traces

MILLISECOND = 1_000_000
ENDLESS = {"max_iterations": 0, "additional_info": MILLISECOND}
FAILS, CRASHES, HANGS, SETS_THE_DEVICE, FAILS_TO_INITIALIZE = range(1, 6)


def link(label, **settings):
    return {"kernel_label": label, "duration": 2 * MILLISECOND} | settings


def action(kind, **parameters):
    return {"type": kind, "label": kind, "parameters": parameters}


def used(kernel):
    return set(kernel.sms.tolist())


def test_every_stock_plugin_logs_its_kernels(sms, run):
    shared = {"duration": MILLISECOND, "shared_memory_size": 20_000}
    matrix = {"thread_count": [16, 8], "additional_info": {"matrix_width": 40}}
    cases = [
        ({"additional_info": 1e6, "block_count": [2, 3]}, ("GPUSpin", 6, 256, 0)),
        ({"plugin": "timer_spin_default_stream"}, ("GPUSpin", 4, 256, 0)),
        (
            {"plugin": "sharedmem_timer_spin", "additional_info": shared},
            ("SharedMem_GPUSpin", 4, 256, 80_000),
        ),
        ({"plugin": "counter_spin"}, ("CounterSpin", 4, 256, 0)),
        ({"plugin": "mandelbrot", "data_size": 2000}, ("BasicMandelbrot", 8, 256, 0)),
        ({"plugin": "inorder_walk", "data_size": 800}, ("WalkKernel", 4, 256, 0)),
        ({"plugin": "random_walk", "data_size": 800}, ("WalkKernel", 4, 256, 0)),
        ({"plugin": "matrix_multiply", **matrix}, ("matrix_multiply", 15, 128, 0)),
        ({"plugin": "cpu_inorder_walk", "data_size": 800, "thread_count": 0}, None),
        ({"plugin": "cpu_random_walk", "data_size": 8}, None),
    ]
    logs = run(*(case for case, _ in cases), max_iterations=2, do_warmup=True)
    for log, (_, expected) in zip(logs, cases, strict=True):
        assert (len(log.iterations), log.multiprocessors, log.stopped) == (2, sms, "")
        shapes = [(k.name, k.blocks, k.threads, k.shared_bytes) for k in log.kernels]
        assert shapes == ([expected] * 2 if expected else [])
        for iteration in log.iterations:
            for kernel in iteration.kernels:
                assert kernel.launch_times[0] - 2 * log.clock_error <= kernel.starts.min()
                assert (kernel.starts < kernel.ends).all()
                assert kernel.ends.max() <= iteration.copy_out[1] + 2 * log.clock_error
    assert len({log.process for log in logs}) == 1
    assert len({log.thread for log in logs}) == len(logs)
    assert len(read_traces([run.logs])) == len(logs)


def test_with_more_benchmarks_than_cpus_each_still_waits_for_its_kernel(sms, run, monkeypatch):
    one = {min(os.sched_getaffinity(0))}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: one)
    for log in run({}, {"plugin": "timer_spin_default_stream"}):
        (iteration,) = log.iterations
        assert iteration.copy_out[1] + 2 * log.clock_error >= log.kernels[0].ends.max()
        assert iteration.copy_out[1] - iteration.copy_in[0] > 0.0099


def test_no_stock_kernel_is_limited_by_its_registers():
    assert max(usage.registers for usage in kernels.assemble("sm_90").usage.values()) <= 32


def test_masks_confine_benchmarks_and_single_kernels(sms, run):
    last = sms // 2 - 1
    chain = [link("A", sm_mask="~0x6"), link("B"), link("C", sm_mask=f"~{1 << last:x}")]
    first, second = run(
        {"sm_mask": "0xfffffffffff0", "block_count": 300, "thread_count": 32},
        {"plugin": "multikernel", "sm_mask": "~100", "block_count": 8, "additional_info": chain},
    )
    assert used(first.kernels[0]) == {*range(8), *range(96, sms)}
    assert list(map(used, second.kernels)) == [{2, 3, 4, 5}, {16, 17}, {sms - 2, sms - 1}]
    assert all(a.ends.max() <= b.starts.min() for a, b in pairwise(second.kernels))


def test_a_plugin_in_c_gets_its_parameters_and_its_mask(sms, run, plugin, capfd):
    settings = {"thread_count": [64, 2], "stream_priority": -1, "sm_mask": "~0x3"}
    (log,) = run({"filename": plugin, "additional_info": 1e6, "block_count": 8} | settings)
    assert (log.benchmark, log.data_size) == ("A plugin in C", 4242)
    (kernel,) = log.kernels
    assert (kernel.name, used(kernel), kernel.launch_times[2]) == ("plugin's spin", {0, 1, 2, 3}, 0)
    assert (kernel.ends - kernel.starts).min() > 0.00099
    assert capfd.readouterr().err.splitlines() == [
        "plugin: 64,2,1 threads, info 1000000, priority -1, mask fffffffffffffffc",
        "plugin: cleaned up",
    ]


def test_a_plugin_that_escapes_its_mask_fails_the_run(sms, run, plugin):
    escaping = {"filename": plugin, "data_size": SETS_THE_DEVICE, "block_count": 50}
    with pytest.raises(DeviceError, match=r"benchmarks\[0\].sm_mask was not honoured") as caught:
        run(escaping | {"sm_mask": "~0x3", "additional_info": 1000})
    assert "cudaSetDevice" in caught.value.hint


def test_scripted_actions_become_driver_calls_in_order(stand_in, run):
    actions = [
        action("malloc", size=5000, host=True),
        action("free"),
        action("memset", size=70, **{"async": False}),
        action("memcpy", size=90, direction="deviceToHost"),
        action("kernel", duration=5, type="counter_spin", block_count=2) | {"delay": 0.01},
        action("synchronize", device=True),
        action("free", host=True),
    ]
    (log,) = run({"plugin": "stream_action", "additional_info": {"actions": actions}})
    calls = stand_in()
    assert calls[calls.index("allocate 5000 pinned") :][:6] == [
        *("allocate 5000 pinned", "free", "fill 70", "copy 90 in a stream"),
        *("synchronize the device", "free pinned"),
    ]
    assert log.kernels[0].launch_times[0] >= log.iterations[0].execute[0] + 0.01


def test_freeing_more_than_was_allocated_fails_in_that_iteration(stand_in, run):
    script = {"actions": [action("free")]}
    with pytest.raises(LimitError, match="free finds no allocation left"):
        run({"plugin": "stream_action", "additional_info": script}, max_iterations=9)
    assert len(trace.read_trace(run.logs / "stream_action_0.json").iterations) == 4


def test_processes_priorities_pinning_and_mps(stand_in, run):
    core = max(os.sched_getaffinity(0))
    first, second = run(
        {"stream_priority": -2, "mps_thread_percentage": 25, "cpu_core": core},
        {"stream_priority": -9, "release_time": 0.05},
        use_processes=True,
    )
    assert (first.process != second.process, first.thread) == (True, None)
    assert first.kernels[0].cpu_core == core
    assert second.kernels[0].launch_times[0] >= first.start_time + 0.05
    streams = {"stream priority=-2 blocking=0", "stream priority=0 blocking=1"}
    assert streams | {"MPS percentage 25.0000"} <= set(stand_in())
    assert sorted(run.notes) == [
        "benchmarks[0].mps_thread_percentage has no effect, as no MPS daemon serves the GPU",
        "benchmarks[1].stream_priority is ignored, as the GPU has only -5 to 0",
    ]


def test_a_barrier_holds_each_iteration_and_strands_nobody(stand_in, run):
    slow, quick, capped = run(
        {"additional_info": 20 * MILLISECOND, "max_iterations": 3},
        {"additional_info": MILLISECOND},
        {"additional_info": MILLISECOND, "max_iterations": 0, "max_time": 0.2},
        max_iterations=5,
        sync_every_iteration=True,
    )
    assert (len(slow.iterations), len(quick.iterations), capped.stopped) == (3, 5, "")
    for before, after in zip(slow.iterations, quick.iterations[1:], strict=False):
        assert after.copy_in[0] >= before.copy_out[1]


def test_a_terminator_stops_the_endless_and_the_unreleased(stand_in, run):
    last, _, unreleased = run({"terminator": True}, ENDLESS, {"release_time": 9999})
    assert (len(last.iterations), unreleased.iterations, last.stopped) == (1, (), "")


def test_nested_scenarios_share_their_hosts_process_and_the_time_origin(sms, run):
    def host(name):
        inner = {"filename": "./bin/timer_spin.so", "thread_count": 32, "block_count": 1}
        benchmarks = [inner | {"log_name": f"{name}{n}.json"} for n in range(2)]
        nested = {"name": name, "max_iterations": 1, "max_time": 0, "benchmarks": benchmarks}
        return {"plugin": "task_host", "additional_info": nested}

    logs = run(host("a"), host("b"), use_processes=True, max_iterations=2)
    for outer, *inner in (logs[:3], logs[3:]):
        for log in inner:
            assert log.process == outer.process
            for around, within in zip(outer.iterations, log.iterations, strict=True):
                assert around.execute[0] < within.kernels[0].starts[0] < around.execute[1]


CLASS = """
from warploom.scheduling import KernelTimes

class Mine:
    name = "my own"

    def initialize(self, parameters):
        self.sm, self.calls = parameters.additional_info["sm"], 0

    def execute(self):
        self.calls += 1
        assert self.calls < 3, "twice is enough"

    def copy_out(self):
        return [KernelTimes("k", 32, [[1000, 3000]], [self.sm])]
"""


def test_a_python_class_runs_until_it_raises(stand_in, run, tmp_path):
    (tmp_path / "my work.py").write_text(CLASS)
    mine = {"filename": f"{tmp_path / 'my work.py'}:Mine", "additional_info": {"sm": 7}}
    with pytest.raises(WarploomError, match=r"Mine.execute raised .* twice is enough") as caught:
        run(mine | {"log_name": "mine.json"}, max_iterations=5)
    assert caught.value.location.line == 12
    log = trace.read_trace(run.logs / "mine.json")
    assert (log.benchmark, [used(kernel) for kernel in log.kernels]) == ("my own", [{7}, {7}])


def test_a_warploom_kernel_is_a_workload(sms, run, monkeypatch):
    vecadd, n = KERNELS["vecadd"], 1 << 16
    arguments = vecadd.make_inputs(np.float32, n=n)
    built = vecadd.compile(*arguments)
    (launch,) = built._instrumented.program.body.find(ops.Launch)
    hints = [value.hint for value in parameters(launch)]
    monkeypatch.setenv("STAND_IN_RECORDS", str(hints.index("block_records")))
    (log,) = run({"filename": "vecadd", "additional_info": {"shape": {"n": n}}, "sm_mask": "~6"})
    (kernel,) = log.kernels
    assert (kernel.blocks, used(kernel)) == (built.grids(*arguments)[0][1], {2, 3, 4, 5})


@pytest.mark.parametrize(
    ("misdeed", "message"),
    [(FAILS, "the plugin's execute failed"), (CRASHES, "the process of .* ended: Abort")],
)
def test_one_failure_stops_the_others_and_leaves_valid_logs(
    stand_in, run, plugin, misdeed, message
):
    failing = {"filename": plugin, "data_size": misdeed, "label": "bad", "log_name": "0.json"}
    with pytest.raises(WarploomError, match=message) as caught:
        run(ENDLESS | failing, ENDLESS)
    assert "benchmarks[0] (bad)" in caught.value.message
    bad, other = read_traces([run.logs]).values()
    assert (len(bad.iterations), other.stopped) == (2, caught.value.message)


def test_a_hung_benchmark_is_ended_after_anothers_failure(stand_in, run, plugin, monkeypatch):
    monkeypatch.setattr(conductor, "GRACE_SECONDS", 0.1)
    common = ENDLESS | {"filename": plugin}
    with pytest.raises(WarploomError, match=r"benchmarks\[1\].*execute failed"):
        run(common | {"data_size": HANGS}, common | {"data_size": FAILS, "release_time": 0.2})
    with pytest.raises(ProcessLookupError):
        os.kill(trace.read_trace(run.logs / "größe_0.json").process, 0)


def test_a_run_that_cannot_start_writes_nothing(stand_in, run, plugin, monkeypatch):
    with pytest.raises(WarploomError, match="initialize failed"):
        run({}, ENDLESS | {"filename": plugin, "data_size": FAILS_TO_INITIALIZE})
    monkeypatch.setenv("STAND_IN_NO_GPU", "1")
    with pytest.raises(NoDeviceError):
        run({})
    assert not run.logs.exists()


def test_ctrl_c_ends_a_run_from_standard_input_with_valid_logs(stand_in, tmp_path):
    benchmark = {"filename": "./bin/timer_spin.so", "thread_count": 32, "block_count": 7}
    root = {"name": "endless", "max_iterations": 0, "max_time": 30, "benchmarks": [benchmark]}
    command = [sys.executable, "-m", "warploom", "sched", "run", "-", "--out", tmp_path / "logs"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = dict.fromkeys(("stdin", "stderr"), subprocess.PIPE)
    (tmp_path / "driver.log").touch()
    # A shell's background jobs ignore SIGINT, and pass that on to their children.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=environment, text=True, preexec_fn=heed, **pipes) as process:
        process.stdin.write(json.dumps(root))
        process.stdin.close()
        while process.poll() is None and "copy 168 in a stream" not in stand_in():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().startswith("error: the run was interrupted")
    log = trace.read_trace(tmp_path / "logs" / "timer_spin_0.json")
    assert (process.returncode, log.stopped) == (1, "the run was interrupted")
    assert log.kernels


def test_two_alignments_correct_drift():
    alignments = [Alignment(10**18, -500, 0, 32), Alignment(10**18 + 10**9, 9500, 0, 32)]
    times = 10**18 + np.array([0, 5 * 10**8])
    assert (to_host(times, alignments) - times).tolist() == [-500, 4500]
