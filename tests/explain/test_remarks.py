"""`built.remarks`: each topic appears where it is true, and plain kernels draw no complaint."""

import importlib.util
import re
from pathlib import Path

import pytest

import warploom as wl
from warploom import codegen, listing, passes
from warploom.errors import ToolError
from warploom.explain.spills import spills_among_dots
from warploom.kernels.attention import attention_kernel
from warploom.kernels.gemm import gemm_kernel

from ..passes import test_attention_variants as variants

HALF, SINGLE = "float16", "float32"
DEFAULT = wl.Schedule()
BUILD = codegen.build


@pytest.fixture(autouse=True)
def _without_tools(monkeypatch):
    """Only spills need a binary, so every other topic is tested without one."""

    def missing(*_):
        raise ToolError("there is no ptxas")

    monkeypatch.setattr(codegen, "build", missing)


@pytest.fixture
def _with_tools(_without_tools, monkeypatch):
    monkeypatch.setattr(codegen, "build", BUILD)


def compiled(kernel, *arguments, schedule=DEFAULT, target="sm_90a"):
    return wl.kernel(kernel.function).with_schedule(schedule).compile(*arguments, target=target)


def matrices(m=4096, n=4096, k=4096, dtype=HALF):
    return [wl.spec(shape, dtype) for shape in ((m, k), (k, n), (m, n))]


def gemm(schedule=DEFAULT, target="sm_90a", **sizes):
    return compiled(gemm_kernel, *matrices(**sizes), schedule=schedule, target=target)


def attention(schedule=DEFAULT, size=128, causal=False):
    tensors = [wl.spec((4, 16, 4096, size), HALF)] * 4
    return compiled(attention_kernel, *tensors, 0.1, causal, schedule=schedule)


def variant(score):
    case = variants.attention(score, queries=256, keys=256)
    return compiled(case.kernel, *case.arguments, schedule=variants.SMALL)


def said(built, topic):
    return "\n".join(remark.text for remark in built.remarks if remark.topic == topic)


def line_of(remark):
    return remark.location.excerpt().splitlines()[0]


@pytest.mark.usefixtures("_with_tools")
@pytest.mark.parametrize("build", [gemm, attention, lambda: attention(causal=True)])
def test_plain_kernels_draw_no_complaint(build):
    remarks = build().remarks
    assert not [x for x in remarks if re.search(r"\bnot\b|\bno (?!bank)|edge tiles", x.text)]
    assert {x.topic for x in remarks}.isdisjoint({"grid", "spills", "mask", "fold", "layout"})
    lines = [remark.location.line for remark in remarks]
    assert (type(remarks), lines, len(set(remarks))) == (tuple, sorted(lines), len(remarks))


def test_a_plain_compile_listens_for_no_remark(monkeypatch):
    run, listeners = passes.run, []

    def spy(program, context, *others, **named):
        listeners.append(context.on_remark)
        run(program, context, *others, **named)

    monkeypatch.setattr(passes, "run", spy)
    built = gemm(k=72)
    assert listeners and not any(listeners)
    assert built.remarks and any(listeners)


@pytest.mark.usefixtures("_with_tools")
def test_a_binary_from_the_disk_has_the_same_remarks(monkeypatch):
    first = gemm(m=64, n=64, k=66).remarks
    monkeypatch.setattr(codegen, "build", lambda *_: pytest.fail("it was built again"))
    assert gemm(m=64, n=64, k=66).remarks == first
    assert any("not TMA" in remark.text for remark in first)


def test_why_a_load_is_not_tma_is_said_once():
    text = said(gemm(n=128, k=4095), "load")
    assert re.findall(r"(\w+): not TMA, as its rows are not known", text) == ["a"]
    assert text.count("not TMA") == 1
    assert re.search(r"b, .*: TMA into a pipeline", text)


@pytest.mark.parametrize(
    ("target", "blamed"), [("sm_80", False), ("gfx942", False), ("sm_90", True), ("sm_100", True)]
)
def test_tma_is_missed_only_on_a_chip_that_has_it(target, blamed):
    text = said(gemm(target=target), "load")
    assert ("TMA" in text, "not TMA, as Warploom uses it only for sm_90a" in text) == (blamed,) * 2


def test_why_a_store_is_not_tma():
    assert "c: not TMA, as its rows are not known" in said(gemm(n=4095), "store")
    assert "not TMA" not in said(gemm(dtype=SINGLE), "store")


@wl.kernel
def biased(a: wl.Tensor, b: wl.Tensor, bias: wl.Tensor, sums: wl.Tensor):
    d = wl.whole(a.shape[1])
    for m in wl.parallel(a.shape[0]):
        for n in wl.serial(b.shape[0]):
            sums[m, n] += wl.dot(a[m, d], b[n, d], d) + bias[m, n]


@wl.kernel
def scattered(a: wl.Tensor, b: wl.Tensor, sums: wl.Tensor):
    d = wl.whole(a.shape[2])
    for h in wl.grid(b.shape[0]):
        for n in wl.parallel(b.shape[1]):
            for m in wl.serial(a.shape[1]):
                wl.atomic_add(sums, (m, n), wl.dot(a[h, m, d], b[h, n, d], d))


@pytest.mark.parametrize(
    ("columns", "text"),
    [(1024, "bias: loaded ahead with the dots' operands"), (1023, "bias: not TMA, as its rows")],
)
def test_a_bias_travels_with_the_operands_or_is_said_not_to(columns, text):
    shapes = (1024, 64), (columns, 64), (1024, columns), (1024, columns)
    schedule = DEFAULT.tile(m=64, n=64).warps(4)
    built = compiled(biased, *(wl.spec(x, HALF) for x in shapes), schedule=schedule)
    (remark,) = re.findall(r"(?m)^bias: .*", said(built, "load"))
    assert remark.startswith(text)


def test_a_store_warp_adds_a_tile():
    operand, schedule = wl.spec((4, 1024, 64), HALF), DEFAULT.tile(m=64, n=64).warps(4)
    built = compiled(scattered, operand, operand, wl.spec((1024, 1024), SINGLE), schedule=schedule)
    assert "a store warp adds it with TMA" in said(built, "atomic")
    assert "not TMA" not in said(built, "atomic")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"dtype": "float64", "target": "sm_89"}, "does not use one for float64 on sm_89"),
        ({"dtype": SINGLE}, 'take float32 only with precision="tf32"'),
        ({"dtype": SINGLE, "target": "gfx942"}, "Warploom does not use one for float32"),
        ({"schedule": DEFAULT.tile(m=32, n=32)}, "=32, and wgmma needs a multiple of 64"),
        ({"schedule": DEFAULT.tile(m=64, n=64).warps(2)}, "multiple of 4 warps, and there are 2"),
        ({"target": "sm_90"}, "not wgmma, as that needs the target sm_90a"),
        ({"target": "sm_100"}, "not tcgen05, as Warploom does not use it yet"),
    ],
)
def test_why_a_dot_has_no_better_instruction(options, text):
    assert text in said(gemm(**options), "dot")


def test_the_best_instruction_of_an_older_chip_needs_no_excuse():
    assert said(gemm(target="sm_80"), "dot").endswith("over k: mma_f16")


def test_nor_does_the_only_instruction_for_float64():
    assert said(gemm(dtype="float64"), "dot").endswith("over k: mma_f64")


def test_overlap_and_ping_pong_in_attention():
    built = attention()
    (deferred,) = (remark for remark in built.remarks if remark.topic == "overlap")
    assert deferred.text.startswith("deferred") and "wl.dot(p." in line_of(deferred)
    assert said(built, "ping-pong") == "the warpgroups take the tensor cores in turn"


def test_overlap_and_ping_pong_that_the_registers_forbid():
    built = attention(DEFAULT.tile(m=256, n=128).warps(8))
    assert re.fullmatch(r"not deferred .* about \d+ registers.*", said(built, "overlap"))
    assert said(built, "ping-pong").startswith("the warpgroups do not take")


@wl.kernel
def branching(q: wl.Tensor, k: wl.Tensor, out: wl.Tensor, first: int):
    d = wl.whole(q.shape[1])
    for m in wl.parallel(q.shape[0]):
        acc = wl.zeros((m, d), wl.float32)
        for n in wl.serial(k.shape[0]):
            s = wl.dot(q[m, d], k[n, d], d)
            if n.start >= first:
                acc += wl.dot(s.astype(k.dtype), k[n, d], n)
        out[m, d] = acc


def test_a_dot_in_a_branch_does_not_overlap():
    built = compiled(branching, *[wl.spec((1024, 64), HALF)] * 3, 3, schedule=DEFAULT.tile(m=64))
    assert said(built, "overlap").endswith("as this one is in a branch")


def test_teams_take_turns_or_are_said_not_to():
    teams = DEFAULT.tile(m=64, n=64).warps(4).persistent().teams(2)
    assert said(gemm(teams), "ping-pong").startswith("2 teams take tiles in turn")
    assert said(gemm(teams, n=127, k=63), "ping-pong").startswith("no teams take turns, as")


def test_a_mask_of_positions_that_stays_and_one_of_data():
    blocks = variant(lambda s, x: x.where(x.j // 8 <= x.i // 8, s, -1e9))
    assert "stays in the main loop, as it is not an inequality" in said(blocks, "mask")
    assert not said(variant(lambda s, x: x.where((s > 0) ^ (x.j > x.i), s, -1e9)), "mask")


def test_an_exponent_that_does_not_fold():
    assert "as it divides by a vector" in said(variant(lambda s, x: s / x.query()), "fold")


def test_a_nearly_empty_grid_is_judged_by_each_compiles_own_sizes():
    kernel = gemm_kernel.with_schedule(DEFAULT.tile(m=128, n=128, k=64).split(k=1).stream_k(False))
    small, large = (kernel.compile(*matrices(m, 256), target="sm_80") for m in (256, 65536))
    text = said(small, "grid")
    assert text.startswith("only 4 blocks for 108 multiprocessors")
    assert "smaller tiles (m, n)" in text and "splits k" in text
    assert not said(large, "grid")


def test_the_launch_that_finishes_a_split_sum_is_no_empty_grid():
    built = gemm(DEFAULT.tile(m=64, n=64).split(k=128), m=64, n=64, k=65536)
    assert "parts" in said(built, "store")
    assert not said(built, "grid")


@pytest.mark.usefixtures("_with_tools")
def test_spills_and_serialised_wgmma():
    built = attention(DEFAULT.tile(m=256, n=128).warps(16), size=64)
    text = said(built, "spills")
    assert f"spills {built.resources.spill_bytes:,} bytes, some in an inner" in text
    assert "waits for each wgmma before it starts the next, because of insufficient reg" in text


@pytest.mark.usefixtures("_with_tools")
def test_a_kernel_that_ptxas_cannot_fit_still_has_remarks():
    built = attention(DEFAULT.tile(m=256, n=128).warps(16))
    assert "needs more than the 112 registers" in said(built, "spills")
    assert "wgmma" in said(built, "dot")


SASS = """\
.text.kernel:
        /*0000*/ NOP ;
.L_tiles:
        /*0010*/ {outer} ;
.L_steps:
        /*0020*/ @!P0 BRA `(.L_wait) ;
.L_ready:
        /*0030*/ HMMA.16816.F32 R4, R8, R12, R4 ;
        /*0040*/ {inner} ;
        /*0050*/ @P1 BRA `(.L_steps) ;
        /*0060*/ {outer} ;
        /*0070*/ @P2 BRA `(.L_tiles) ;
        /*0080*/ EXIT ;
.L_wait:
        /*0090*/ BRA `(.L_ready) ;
"""


@pytest.mark.parametrize("inside", [False, True])
def test_only_the_innermost_loop_of_dots_counts_for_spills(inside):
    text = SASS.format(outer="STL [R1], R2", inner="LDL R2, [R1]" if inside else "NOP")
    assert spills_among_dots(listing.read("sass", text)) is inside


def product(a, b, m, n, k):
    return wl.dot(a[m, k], b[k, n], k)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_remark_in_a_helper_stays_in_the_kernels_file(tmp_path, elsewhere):
    path = Path(tmp_path, "helpers.py")
    path.write_text(
        "import warploom as wl\ndef product(a, b, m, n, k):\n return wl.dot(a[m, k], b[k, n], k)\n"
    )
    spec = importlib.util.spec_from_file_location("helpers", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    helper = module.product if elsewhere else product

    @wl.kernel
    def calling(a: wl.Tensor, b: wl.Tensor, c: wl.Tensor):
        k = wl.whole(a.shape[1])
        for m, n in wl.parallel(*c.shape):
            c[m, n] = helper(a, b, m, n, k)

    (remark,) = (x for x in compiled(calling, *matrices(k=64)).remarks if x.topic == "dot")
    assert remark.location.file == __file__
    assert ("= helper(" if elsewhere else "return wl.dot") in line_of(remark)
    assert remark.text.endswith("(in helpers.py:3)") == elsewhere
