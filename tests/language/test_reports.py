"""`print` and `assert` in a kernel say the same at every stage, and on the GPU."""

import ctypes
from functools import partial

import numpy as np
import pytest

import warploom as wl
from warploom.ir import logs, to_text
from warploom.ir.parser import parse

from ..passes.harness import BF16, normal, stages
from ..runtime import stand_in

TILED = wl.Schedule().tile(m=2)


@wl.kernel
def chatty(x: wl.Tensor, scale: float):
    print("shape", x.shape, "{of}", x.dtype, f"× {scale:.1f}")  # noqa: RUF001
    n = wl.whole(x.shape[1])
    for m in wl.parallel(x.shape[0]):
        print(x[m, n], x[m, n] > 2, sep=" | ")
        print(f"{wl.sum(x[m, n], n):6.2f} in tile {m.start=}")


SAID = """\
shape (3, 2) {of} bfloat16 × 0.2
[m=0, n=0] 0.5 | False
[m=0, n=1] -1 | False
[m=1, n=0] 3 | True
[m=1, n=1] nan | False
[m=0]  -0.50 in tile m.start=0
[m=1]    nan in tile m.start=0
[m=2, n=0] inf | True
[m=2, n=1] 0 | False
[m=2]    inf in tile m.start=2
"""  # noqa: RUF001
X = np.array([[0.5, -1], [3, np.nan], [np.inf, 0]], BF16)


@wl.kernel
def gather(table: wl.Tensor, where: wl.Tensor, y: wl.Tensor, stride: int):
    assert stride > 0, f"stride is {stride}"
    for m in wl.parallel(where.shape[0]):
        assert where[m] > 0
        assert where[m] < table.shape[0], f"{where[m]} is past the table's {table.shape[0]} rows"
        y[m] = table[where[m] * stride]


def gathering(*where, stride=1):
    return normal(5), np.array(where, np.int32), np.zeros(len(where), np.float32), stride


@pytest.mark.parametrize(
    ("stage", "target"),
    [("tile", "sm_90a"), ("log-reports", "sm_90a"), (None, "sm_90a"), (None, "gfx942")],
)
def test_print_gives_a_line_for_each_position(stage, target, capsys):
    built = chatty.with_schedule(TILED).compile(X, 0.25, target=target)
    built.emulate(X, 0.25, stage=stage)
    assert capsys.readouterr().out == SAID
    assert built.binary


def test_reports_survive_as_text():
    for program in stages(chatty, X, 0.25).values():
        assert to_text(parse(text := to_text(program))) == text


@pytest.mark.parametrize("stage", ["tile-ir", "mask-edges", None])
def test_assert_names_the_line_and_the_position(stage):
    run = partial(gather.compile(*gathering(1, 2, 3)).emulate, stage=stage)
    run(*(arguments := gathering(1, 4, 2)))
    np.testing.assert_array_equal(arguments[2], arguments[0][[1, 4, 2]])
    with pytest.raises(wl.RunError, match=r"\[m=1\] assertion failed: where\[m\] > 0\n +assert wh"):
        run(*gathering(1, 0, 0))
    with pytest.raises(wl.RunError, match=r"\[m=2\] assertion failed: 7 is past the table's 5 r"):
        run(*gathering(1, 2, 7))


def test_an_assert_on_sizes_is_checked_before_any_launch():
    arguments = gathering(1, 2, 3, stride=0)
    with pytest.raises(wl.RunError, match="assertion failed: stride is 0"):
        gather.compile(*arguments).emulate(*arguments)
    assert not arguments[2].any()


@pytest.mark.parametrize("target", ["sm_90a", "gfx1101"])
def test_an_error_that_nobody_hears_traps(target):
    built = gather.compile(*gathering(1), target=target)
    assert "trap" in built.stages["ptx" if target == "sm_90a" else "amdgcn"]


def test_the_blocks_that_fill_up_a_cluster_report_nothing(capsys):
    @wl.kernel
    def kernel(x: wl.Tensor):
        for m in wl.parallel(x.shape[0]):
            print(m.start)
            x[m] = 1

    x = np.zeros(5)
    kernel.with_schedule(TILED.cluster(m=2)).compile(x).emulate(x)
    assert sorted(capsys.readouterr().out.split()) == ["0", "2", "4"]


def test_a_pipelined_product_can_assert():
    @wl.kernel
    def kernel(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor):
        for m, n in wl.parallel(a.shape[0], b.shape[1]):
            acc = wl.zeros((m, n))
            for k in wl.serial(a.shape[1]):
                acc += wl.dot(a[m, k], b[k, n], k)
            assert acc == acc, "NaN"
            c[m, n] = acc

    a, b, c = normal(70, 64, dtype=BF16), normal(64, 40, dtype=BF16), np.zeros((70, 40), BF16)
    built = kernel.with_schedule(wl.Schedule().tile(m=64, n=32)).compile(a, b, c)
    built.emulate(a, b, c)
    a[66, 3] = np.nan
    with pytest.raises(wl.RunError, match=r"\[m=66, n=0\] assertion failed: NaN"):
        built.emulate(a, b, c)
    assert "tma_load" in built.stages["unroll"]


def test_lines_beyond_the_limit_are_counted(capsys, monkeypatch):
    monkeypatch.setitem(logs.MOST_ROWS, "print", 3)

    @wl.kernel
    def kernel(x: wl.Tensor):
        for i in range(5):
            print(i + x[0])

    x = np.zeros(1, np.uint64)
    kernel.compile(x).emulate(x)
    assert capsys.readouterr().out == "0\n1\n2\n... and 2 more lines\n"


@pytest.mark.parametrize(
    ("style", "problem"), [("d", "does not suit"), ("9999f", "width over 999")]
)
def test_a_bad_format_is_refused_at_its_line(style, problem):
    @wl.kernel
    def kernel(x: wl.Tensor):
        print(f"{x[0]:{style}}")

    with pytest.raises(wl.KernelError, match=rf"{problem}.*\n +print"):
        kernel.compile(normal(1))


def positive(x: wl.Tensor):
    assert x[0] > 0, f"it is {x[0]}"


def log_of_launch(driver, monkeypatch):
    """Call a kernel on the stand-in, which reports an error, and give the log's header."""
    stand_in.install_frameworks(monkeypatch).torch = stand_in.STREAM
    headers = []

    def kernel(x, has_any, log):
        words = (ctypes.c_int64 * 6).from_address(log)
        headers.append(words[:3])
        words[logs.ROWS], words[5] = 1, -7

    driver.expect, driver.kernel = [ctypes.c_uint64, ctypes.c_bool, ctypes.c_uint64], kernel
    wl.kernel(positive)(stand_in.TorchTensor(stand_in.aligned(1, np.int32)))
    return headers


def test_a_call_waits_for_its_log_and_frees_it(driver, monkeypatch):
    with pytest.raises(wl.RunError, match="assertion failed: it is -7"):
        log_of_launch(driver, monkeypatch)
    assert f"synchronize {stand_in.STREAM}" in driver.log
    assert driver["allocations"] == 0


def test_a_captured_call_marks_its_log_unheard(driver, monkeypatch):
    driver["capturing"] = 1
    assert log_of_launch(driver, monkeypatch) == [[0, 0, 1]]


@pytest.mark.gpu
def test_on_the_gpu(capsys):
    chatty.with_schedule(TILED)(X, 0.25)
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(SAID.splitlines())
    gather(*gathering(1, 4, 2))
    with pytest.raises(wl.RunError, match=r"\[m=2\] assertion failed: 7 is past"):
        gather(*gathering(1, 2, 7))
