"""The page in Chromium. Tests that need no SASS show one listing, which spares nvdisasm's start."""

import re
import shutil
from importlib.resources import files
from pathlib import Path

import pytest

from warploom import listing
from warploom.listing.ptxas import assemble
from warploom.listing.resources import read_resources
from warploom.pad.server import SAMPLES

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect

SAXPY = files("warploom.pad").joinpath("samples/saxpy.cu").read_text()
SOFTMAX = files("warploom.pad").joinpath("samples/softmax.py").read_text()


def line(page, pane: str, text: str):
    return page.locator(f"#{pane} .cm-line", has_text=text).first


def retype(page, text: str) -> None:
    page.focus("#own .cm-content")
    page.keyboard.press("Control+a")
    page.keyboard.insert_text(text)


def copy_all(page, pane: str) -> str:
    page.focus(f"#{pane} .cm-content")
    page.keyboard.press("Control+a")
    page.keyboard.press("Control+c")
    return page.evaluate("navigator.clipboard.readText()")


def shown(page, text: str, pane: str = "listing-0") -> None:
    expect(line(page, pane, text)).to_be_visible()


def styled(locator, name: str) -> None:
    expect(locator).to_have_class(re.compile(rf"\b{name}\b"))


def test_lines_are_linked_lit_and_explained(visit, url: str) -> None:
    page = visit(url)
    shown(page, "FFMA", "listing-1")
    styled(line(page, "source", "printf"), "idle")
    line(page, "source", "sum += x[i]").click(position={"x": 20, "y": 8})
    styled(line(page, "listing-0", "fma.rn"), "lit")
    styled(line(page, "listing-1", "FFMA"), "lit")
    for strip in page.locator(".strip").all():
        expect(strip.locator("path.lit[data-line='22']").first).to_be_attached()

    line(page, "listing-1", "LDG").locator(".syntax-opcode").hover()
    styled(line(page, "listing-0", "ld.global"), "exact")
    styled(line(page, "source", "sum += x[i]"), "lit")
    expect(page.locator(".help")).to_contain_text(re.compile(r"global memory.*Stall.*barrier \d"))
    for mark in ("path.forward", "path.backward", ".live.peak"):
        expect(page.locator(f"#listing-1 {mark}").first).to_be_attached()
    page.click("[data-switch=control]")
    expect(page.locator("#listing-1 .gutter-control")).to_contain_text(re.compile(r"w\d"))

    curve = page.locator(".strip path[data-line='22']").first
    before = curve.get_attribute("d")
    page.locator("#listing-0 .cm-scroller").evaluate("scroller => scroller.scrollTop += 40")
    expect(curve).not_to_have_attribute("d", before)
    page.click("[data-switch=curves]")
    expect(page.locator(".strip path")).to_have_count(0)


def test_registers_are_marked_and_traced(visit, url: str) -> None:
    page = visit(url, both=False)
    page.select_option("#sources", "saxpy.cu")
    result, factor = (
        line(page, "listing-0", "fma.rn").locator(".syntax-register").nth(n) for n in (0, 2)
    )
    factor.click()
    expect(page.locator(".mark-0")).to_have_count(2)
    result.click()
    expect(page.locator(".mark-1")).to_have_count(2)
    styled(line(page, "listing-0", "st.global"), "dependent distance-1")
    styled(line(page, "listing-0", "ld.global"), "precedent distance-1")
    styled(line(page, "listing-0", "mul.wide"), "precedent distance-3")
    factor.click()
    expect(page.locator(".mark-0")).to_have_count(0)
    page.keyboard.press("Escape")
    expect(page.locator(".text .marked, .text .precedent")).to_have_count(0)


def test_edits_are_diffed_copied_and_kept(visit, url: str) -> None:
    page = visit(url, both=False)
    page.select_option("#sources", "saxpy.cu")
    shown(page, "saxpy")
    page.click("#pin")
    retype(page, SAXPY.replace("a * x[i] +", "a * x[i] *"))
    styled(line(page, "listing-0", "fma.rn"), "removed")
    retype(page, SAXPY.replace("a * x[i] +", "a / x[i] *"))
    styled(line(page, "listing-0", "div.rn"), "added")
    styled(line(page, "listing-0", "fma.rn"), "removed")
    expect(page.locator(".registers .change")).to_have_text(re.compile(r"\+\d"))
    page.select_option("#against", "previous")
    expect(line(page, "listing-0", "fma.rn")).to_have_count(0)

    copied = copy_all(page, "listing-0")
    assert re.search(r"^// +mul.*\n/\*new\*/ +div", copied, re.M)
    assert assemble(copied, listing.Options()).cubin

    page.reload()
    shown(page, "a / x[i]", "source")
    page.click("#revert")
    shown(page, "a * x[i] +", "source")


def test_comments_errors_and_the_compile_button(visit, url: str) -> None:
    page = visit(url, both=False)
    page.select_option("#sources", "saxpy.cu")
    shown(page, "saxpy")
    retype(page, f"// one\n// two\n{SAXPY}")
    expect(page.locator("#status")).to_contain_text("no change to compile")
    expect(page.locator(".strip path[data-line='7']").first).to_be_attached()

    page.click("[data-switch=automatic]")
    retype(page, f"{SAXPY}#error <img src=x onerror=alert(1)>\n")
    expect(page.locator("#status")).to_contain_text("Edited")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#problems li")).to_contain_text("<img src=x")
    expect(page.locator("#listing-0 .text")).to_have_css("opacity", "0.4")
    shown(page, "fma.rn")
    assert page.locator("#problems img").count() == 0
    assert "%3Cimg" in page.get_attribute("#problems a", "href")
    expect(page.locator(".cm-lintRange-error").first).to_be_visible()
    page.click("#problems li button")
    page.keyboard.insert_text("HERE")
    shown(page, "HEREerror", "source")

    retype(page, SAXPY)
    page.click("#compile")
    expect(page.locator("#listing-0 .text")).to_have_css("opacity", "1")


def test_options_views_and_a_listing_that_stays_put(visit, url: str) -> None:
    page = visit(url, both=False)
    page.select_option("#sources", "matmul.cu")
    expect(page.locator(".shared .value")).to_have_text("2,048B")
    scroller = page.locator("#listing-0 .cm-scroller")
    scroller.evaluate("scroller => scroller.scrollTop = 700")
    page.click("text=Options")
    page.fill("[name=defines]", "TILE=32")
    expect(page.locator(".shared .change")).to_have_text("+6,144")
    expect(page.locator("#listing-0 .changes")).to_be_visible()
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert scroller.evaluate("scroller => scroller.scrollTop") == 700
    page.keyboard.press("Escape")

    scroller.evaluate("scroller => scroller.scrollTop = 0")
    page.select_option("#target", "sm_80")
    shown(page, ".target sm_80")
    page.click("[data-switch=clean]")
    shown(page, "_Z6matmul")
    page.select_option("#listing-0 select", "stripped")
    shown(page, "#define TILE 16")
    assert line(page, "listing-0", "Try").count() == 0


def test_a_whole_program_has_a_picker(visit, url: str) -> None:
    page = visit(url, both=False)
    page.select_option("#sources", "program.cu")
    page.click("#kernel")
    page.click("text=smooth<double>(double const*, double*, int)")
    shown(page, "smooth_double")
    expect(page.locator("#status")).to_contain_text("nvcc")


def test_python_stages_shapes_and_amd(visit, url: str) -> None:
    page = visit(url, both=False)
    page.select_option("#sources", "softmax.py")
    page.select_option("#listing-0 select", "tile-ir")
    line(page, "listing-0", "exp(").hover(position={"x": 9, "y": 9})
    styled(line(page, "source", "wl.exp"), "lit")
    page.click("text=Options")
    page.select_option("[name=dtype]", "float16")
    page.fill("[name=shape]", "n=512")
    page.fill("[name=schedule]", '{"version": 1, "warps": 2}')
    expect(line(page, "listing-0", "f16")).to_contain_text("512")
    expect(page.locator("#resources")).to_contain_text("With 64 threads")
    page.fill("[name=grad]", "x")
    expect(page.locator("#listing-0")).to_contain_text("softmax_grad")
    page.fill("[name=grad]", "")
    page.select_option("#target", "gfx942")
    page.click("#listing-0 >> text=AMDGCN")
    shown(page, "s_load")
    expect(page.locator(".scalar_registers")).to_be_visible()
    expect(page.locator(".strip path").first).to_be_attached()


def test_remarks_stay_at_their_lines_and_passes_are_stepped_through(visit, url: str) -> None:
    page = visit(url, both=False)
    page.select_option("#sources", "softmax.py")
    under_loop = page.locator("#own .cm-line:has-text('wl.parallel') + .remarks")
    expect(under_loop).to_contain_text(re.compile(r"schedule.*warps"))
    page.focus("#own .cm-content")
    page.keyboard.insert_text("# one\n# two\n")
    expect(page.locator("#status")).to_contain_text("no change to compile")
    expect(under_loop).to_contain_text("schedule")
    line(page, "source", "wl.parallel").click()
    page.keyboard.press("End")
    page.keyboard.insert_text("  # three\n# four")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("End")
    page.keyboard.type("  # five")
    typed = SOFTMAX.replace("0]):", "0]):  # three\n# four").replace("32)\n", "32)  # five\n")
    assert copy_all(page, "own") == f"# one\n# two\n{typed}"
    page.click("[data-switch=remarks]")
    expect(page.locator("#own .remarks")).to_have_count(0)

    menu = page.locator("#listing-0 select")
    labels = menu.locator("option").all_text_contents()
    changing = [label.split() for label in labels if "+" in label]
    assert len(changing) > 3 and any("no change" in label for label in labels)
    page.get_by_label("Next pass").first.click()
    expect(menu).to_have_value("tile-ir")
    for name, _, added, removed in changing[:4]:
        page.get_by_label("Next pass").first.click()
        expect(menu).to_have_value(name)
        expect(page.locator("#listing-0 .changes")).to_have_text(added + removed)
    page.locator("#listing-0 .cm-content").press("[")
    expect(menu).to_have_value(changing[2][0])


def test_ptx_and_a_cubin_are_inputs(visit, url: str, tmp_path: Path) -> None:
    page = visit(url, both=False, stages=["sass", "sass"])
    page.select_option("#sources", "scale.ptx")
    line(page, "listing-0", "FMUL").hover(position={"x": 9, "y": 9})
    styled(line(page, "source", "mul.f32"), "lit")
    options = listing.Options()
    cubin = assemble(listing.translate(SAXPY, options).ptx, options).cubin
    (tmp_path / "k.cubin").write_bytes(cubin)
    page.set_input_files("#upload", tmp_path / "k.cubin")
    shown(page, "saxpy:")
    expect(page.locator("#own")).to_be_hidden()
    expect(page.locator(".registers .value")).to_have_text(str(read_resources(cubin)[0].registers))


def test_a_file_is_saved_followed_and_never_overwritten_unasked(
    visit, host, tmp_path: Path
) -> None:
    path = tmp_path / "my größe.cu"
    path.write_text(SAXPY)
    page = visit(host.serve(path), both=False)
    path.write_text(SAXPY.replace("saxpy", "theirs"))
    shown(page, ".entry theirs")
    retype(page, SAXPY.replace("saxpy", "mine"))
    page.keyboard.press("Control+s")
    expect(page.locator("#save")).to_be_hidden()
    assert "mine" in path.read_text()

    retype(page, SAXPY.replace("saxpy", "unsaved"))
    path.write_text("// again theirs")
    page.click("text=Decide later")
    page.keyboard.press("Control+s")
    expect(page.locator("#notice")).to_be_visible()
    assert path.read_text() == "// again theirs"
    page.click("text=Overwrite it with mine")
    expect(page.locator("#save")).to_be_hidden()
    assert "unsaved" in path.read_text() and list(tmp_path.iterdir()) == [path]


def test_themes_handles_and_keys(visit, url: str) -> None:
    page = visit(url, both=False)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    width, handle = page.locator("#source").bounding_box()["width"], page.locator(".strip").first
    handle.drag_to(page.locator("#source"))
    handle.press("ArrowRight")
    assert page.locator("#source").bounding_box()["width"] == pytest.approx(width / 2, abs=30)
    page.keyboard.press("Alt+2")
    expect(page.locator("#listing-0 .cm-content")).to_be_focused()
    page.keyboard.press("p")
    expect(page.locator("#source .lit")).to_have_count(1)


def test_run_times_a_kernel(
    visit, host, _stand_in_library: Path, tmp_path: Path, monkeypatch
) -> None:
    shutil.copy(_stand_in_library, tmp_path / "libcuda.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    page = visit(host.serve(), both=False)
    page.fill("[name=block]", "64")
    expect(page.locator("#resources")).to_contain_text("With 64 threads")
    page.get_by_label("Kind of x").select_option("index")
    page.click("#run-button")
    expect(page.locator("#run-result")).to_contain_text(re.compile("median.*x = 0, 1, 2"))
    page.get_by_label("Value or length of n").fill("many")
    page.click("#run-button")
    expect(page.locator("#run-result")).to_contain_text("n needs a value of int32")

    page.select_option("#sources", "softmax.py")
    shown(page, "softmax")
    page.click("#run-button")
    expect(page.locator(".timeline")).to_contain_text(re.compile(r"blocks in [\d.]+ waves"))
    expect(page.locator(".timeline canvas")).to_be_visible()


def test_sass_is_edited_with_hazards_and_errors_live(visit, url: str) -> None:
    page = visit(url)
    page.select_option("#sources", "saxpy.cu")
    shown(page, "saxpy:", "listing-1")
    page.click("#listing-1 .edit")
    shown(page, "!Kernel", "source")
    line(page, "listing-0", "FFMA").hover(position={"x": 9, "y": 9})
    styled(line(page, "source", "FFMA"), "lit")
    text = copy_all(page, "source")
    retype(page, re.sub(r"(FFMA.*) wait=[\d,]+", r"\1", text))
    expect(page.locator("#problems .warning").first).to_contain_text("wait")
    retype(page, text.replace("FFMA", "FFNA"))
    expect(page.locator("#problems .error")).to_contain_text("FFNA")


def test_everything_fits_a_small_screen(visit, url: str) -> None:
    page = visit(url)
    page.set_viewport_size({"width": 1280, "height": 720})
    heights = "lines => lines.map(line => line.offsetHeight)"
    bars = page.locator("#toolbar, .pane > header, .pane > footer, .figures, #launch input")
    cut = "x => x.scrollWidth > x.clientWidth || x.scrollHeight > x.clientHeight"
    cut = f"bars => bars.filter({cut}).map(x => x.innerText)"
    for sample in sorted(SAMPLES, key=lambda name: name == "gemm.py"):
        page.select_option("#sources", sample)
        assert set(page.locator("#own .cm-line").evaluate_all(heights)) == {20}, sample
    shown(page, "gemm:", "listing-1")
    assert bars.evaluate_all(cut) == []
    assert page.locator(".figures").bounding_box()["height"] < 70
    many = "".join(
        f"__global__ void kernel_{n}(int* x, const float* y) {{ *x = *y; }}" for n in "ab"
    )
    page.set_input_files("#upload", {"name": "a.cu", "mimeType": "", "buffer": many.encode()})
    shown(page, "kernel_a", "listing-1")
    retype(page, many.replace("*x = *y", "*x = *x / *y"))
    expect(page.locator("#listing-1 .changes")).to_be_visible()
    assert page.locator("#toolbar").bounding_box()["height"] < 50
    assert bars.evaluate_all(cut) == []
