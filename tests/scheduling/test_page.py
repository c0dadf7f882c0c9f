"""The page of blocks, in Chromium. The tests see only what is drawn on its canvas."""

import json

import pytest

from tests.trace.samples import detailed
from warploom import scheduling
from warploom.scheduling import plots
from warploom.targets import get_target

SPY = """
const pen = CanvasRenderingContext2D.prototype, { fillRect, fillText, scale } = pen;
pen.scale = function (...values) {
  window.drawn = { boxes: [], texts: [] };
  scale.apply(this, values);
};
pen.fillRect = function (x, y, width, height) {
  drawn.boxes.push({ x, y, width, height, colour: this.fillStyle });
  fillRect.call(this, x, y, width, height);
};
pen.fillText = function (text, x, y) {
  drawn.texts.push({ text, colour: this.fillStyle, ground: drawn.boxes.at(-1).colour });
  fillText.call(this, text, x, y);
};
"""
BLUE = "#1f77b4"
FULL = {"thread_count": 1024, "block_count": 792, "additional_info": 1e7}


@pytest.fixture
def show(browser, scenario, tmp_path):
    """Opens the page of these benchmarks. An exception in its script fails the test."""
    context, errors = browser.new_context(viewport={"width": 1280, "height": 720}), []
    context.add_init_script(SPY)

    def open_page(*benchmarks, scheme="light", **crop):
        if crop.get("detail"):
            traces = [detailed()]
        else:
            traces = scheduling.simulate(scenario(*benchmarks), get_target("sm_90")).values()
        (tmp_path / "page.html").write_text(plots.to_page(plots.Scene(traces), **crop), "utf-8")
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.emulate_media(color_scheme=scheme)
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    context.close()
    assert not errors


def drawn(page):
    frame = "new Promise(done => requestAnimationFrame(() => done(JSON.stringify(drawn))))"
    return json.loads(page.evaluate(frame))


def axes(page):
    """The labels of the time axis, and those of the SMs."""
    texts = [each["text"] for each in drawn(page)["texts"]]
    return [x for x in texts if x.endswith("s")], [x for x in texts if x.startswith("SM ")]


def changed_axes(page, key):
    before = axes(page)
    page.keyboard.press(key)
    names = zip(("time", "SMs"), before, axes(page), strict=True)
    return [name for name, old, new in names if old != new]


def blocks(page):
    return [box for box in drawn(page)["boxes"] if box["colour"] == BLUE]


def contrast(*colours):
    def luminance(colour):
        parts = [byte / 255 for byte in bytes.fromhex(colour[1:])]
        r, g, b = (x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in parts)
        return 0.2126 * r + 0.7152 * g + 0.0722 * b

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


def background(page):
    text = page.evaluate("getComputedStyle(document.body).backgroundColor")
    return "#" + bytes(map(int, text[4:-1].split(","))).hex()


def test_each_key_works_on_its_own_axis_with_no_click(show):
    page = show(FULL)
    whole = axes(page)
    for key in ("Shift+Equal", "Equal", "NumpadAdd", "Shift+Minus", "ArrowRight", "ArrowLeft"):
        assert changed_axes(page, key) == ["time"], key
    for key in ("Shift+ArrowUp", "ArrowUp", "ArrowDown", "Shift+ArrowDown", "Shift+ArrowUp"):
        assert changed_axes(page, key) == ["SMs"], key
    page.keyboard.press("0")
    assert axes(page) == whole


def test_plus_zooms_in_and_minus_out(show):
    page = show(FULL)
    widths = []
    for key in ("0", "Shift+Equal", "Minus"):
        page.keyboard.press(key)
        widths.append(max(box["width"] for box in blocks(page)))
    assert widths == pytest.approx([widths[0], widths[0] / 0.7, widths[0]], abs=1)


def test_keys_work_after_a_control_was_used_and_leave_the_browsers_own_alone(show):
    page = show(FULL)
    for control in ("#reset", "#dark", "#legend input"):
        page.click("#reset")
        page.click(control)
        assert changed_axes(page, "Shift+Equal") == ["time"], control
    assert changed_axes(page, "Control+Minus") == []


def test_the_page_opens_on_the_crop_and_holds_the_rest(show):
    page = show(FULL, start=0.012, end=0.018)
    times, _ = axes(page)
    assert (times[0], times[-1], len(blocks(page))) == ("12 ms", "18 ms", 264)
    page.click("#reset")
    assert (axes(page)[0][0], len(blocks(page))) == ("0 ms", 792)


@pytest.mark.parametrize(
    "small",
    [
        {"block_count": 1, "thread_count": 1024},
        {"block_count": 8, "thread_count": 32},
        {"block_count": 40, "thread_count": 128},
        {"block_count": 4, "additional_info": 10_000, "release_time": 2},
    ],
)
def test_a_small_scenario_opens_with_blocks_large_enough_for_labels(show, small):
    page = show(small)
    assert min(box["width"] for box in blocks(page)) > 1000
    labels = [x["text"] for x in drawn(page)["texts"] if x["ground"] == BLUE]
    assert {f"GPUSpin: {number}" for number in range(small["block_count"])} <= set(labels)


def test_fitted_lanes_keep_their_sms_numbers_and_the_whole_chip_is_a_click_away(show):
    page = show({"block_count": 2, "sm_mask": "~0x20"})
    assert axes(page)[1] == ["SM 10", "SM 11"]
    assert page.inner_text("#caption") == "2 of 132 SMs in use; a lane is 8 of 64 warps"
    page.hover("canvas", position={"x": 600, "y": 60})
    assert "on SM 11" in page.inner_text("#tip")
    page.get_by_label("Whole chip").check()
    assert (axes(page)[1][-1], len(blocks(page))) == ("SM 130", 2)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_is_readable_on_every_colour(show, scheme):
    page = show(*[{"block_count": 1}] * 32, scheme=scheme)
    texts = drawn(page)["texts"]
    labels = {x["ground"]: x["colour"] for x in texts if x["text"].startswith("GPUSpin")}
    assert len(labels) == 32
    assert min(contrast(*pair) for pair in labels.items()) >= 4.5
    assert contrast(texts[-1]["colour"], background(page)) >= 4.5
    if scheme == "dark":
        assert min(contrast(fill, background(page)) for fill in labels) >= 3


def test_the_theme_follows_the_system_and_can_be_switched(show):
    page = show(FULL, scheme="dark")
    assert contrast(background(page), "#000000") < 1.2
    page.get_by_label("Dark").uncheck()
    assert background(page) == "#ffffff"


def test_the_page_of_detail_names_its_rows_and_describes_a_sum(show):
    page = show(detail=True)
    texts = [each["text"] for each in drawn(page)["texts"]]
    assert {"compute, block 0", "load, block 1", "line 6: tiles"} <= set(texts)
    page.locator("canvas").hover(position={"x": 300, "y": 20})
    assert "a load of w\nblock 0 on SM 0\n25.0% of the time" in page.locator("#tip").inner_text()
