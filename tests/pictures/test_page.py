"""An explanation as headless Chromium shows it."""

from dataclasses import replace

import numpy as np
import pytest

from gpuemu_core.base import dtypes
from gpuemu_core.base.text import visible
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.explanation import Causes, Event, Explanation, Line, Link, Picture, Suspect
from gpuemu_core.model.verdict import Comparison, failed
from gpuemu_core.pictures.page import MOST_ELEMENTS, page
from tests.pictures.support import picture

CASE = CaseResult(7, "fail", failed("mismatch", "3 of 9 elements wrong"), "float32", {"x": (3, 3)})
BARE = Explanation(Header("tail", "softmax", "", "torch", "emulated", "sm_90", {}), CASE)
HOSTILE = (
    '</script></style></title><img src=x onerror="alert(1)"><!--\'`&lt;{{7*7}}\u2028\ud800\x00\x1b\u202e end'
)
# The box, in CSS pixels, around the pixels that have one of the page's colours, and the separate runs of columns.
PAINTED = """(canvas, name) => {
  const colour = parseInt(getComputedStyle(canvas).getPropertyValue(name).slice(1), 16);
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data, width } = copy.getImageData(0, 0, canvas.width, canvas.height);
  const xs = new Set(), ys = new Set();
  for (let at = 0; at < data.length; at += 4) {
    if (data[at + 3] === 255 && (data[at] << 16 | data[at + 1] << 8 | data[at + 2]) === colour) {
      xs.add(at / 4 % width), ys.add(Math.floor(at / 4 / width));
    }
  }
  const runs = (all) => [...all].filter((at) => !all.has(at - 1)).sort((a, b) => a - b);
  return xs.size ? { xs: runs(xs), ys: runs(ys), right: Math.max(...xs) + 1, bottom: Math.max(...ys) + 1 } : null;
}"""


@pytest.fixture
def opened(show):
    return lambda *pictures, **more: show(page(replace(BARE, pictures=pictures, **more)).encode())


def painted(shown, colour, panel="error"):
    return shown.locator(f"#{panel} canvas").evaluate(PAINTED, f"--{colour}")


def readout(shown):
    return " ".join(shown.inner_text("#readout").split())


def test_errors_tiles_and_the_worst_element_are_where_they_should_be(opened):
    shown = opened(picture((10, 40), (np.s_[4:, 32:], 2), ((7, 35), 20), axes="BH", tile=(4, 16)))
    right, wrong, worst = (painted(shown, f"level{level}") for level in (1, 2, 3))
    left, top = right["xs"][0], right["ys"][0]
    width, height = (wrong["right"] - left) / 40, (wrong["bottom"] - top) / 10

    def cell(x, y):
        return pytest.approx(((y - top) / height, (x - left) / width), abs=0.2)

    assert cell(wrong["xs"][0], wrong["ys"][0]) == (4, 32) and cell(worst["xs"][0], worst["ys"][0]) == (7, 35)
    # The tiles' lines cut the right elements into pieces.
    assert cell(right["xs"][1], right["ys"][1]) == (4, 16) and cell(right["xs"][2], right["ys"][2]) == (8, 32)
    assert len(painted(shown, "above", "expected")["xs"]) == 3 and "4 × 16" in shown.inner_text("#tile")

    assert readout(shown) == "y[7, 35] expected 1 actual 3.5 budget ± 0.13 wrong, 20× its budget"
    shown.locator("#actual canvas").hover(position={"x": left + 2.5 * width, "y": top + 1.5 * height})
    assert readout(shown) == "y[1, 2] expected 1 actual 1 budget ± 0.13 right, 0× its budget"
    assert not shown.is_visible("#map") and not shown.is_visible("#left-out")


def test_the_worst_element_is_ringed_in_every_panel(opened):
    shown = opened(picture((10, 40), ((3, 20), 20)))
    worst = painted(shown, "level3")
    for panel in ("expected", "actual", "error"):
        ring = painted(shown, "mark", panel)
        assert ring["xs"][0] + ring["right"] == pytest.approx(worst["xs"][0] + worst["right"], abs=3)
        assert ring["ys"][0] + ring["bottom"] == pytest.approx(worst["ys"][0] + worst["bottom"], abs=3)


def test_slices_axes_and_pictures_are_chosen_by_keyboard_and_pointer(opened):
    found = picture((4, 6, 8), ((2, 1, 5), 2000), (np.s_[3, :, 0], 2), axes="BND")
    shown = opened(found, picture((2,), (1, np.nan), title="shrunk"))
    assert readout(shown).startswith("y[2, 1, 5]") and not painted(shown, "level2")
    strip = shown.locator(".axis canvas").first
    starts = [strip.evaluate(PAINTED, f"--level{level}")["xs"][0] for level in (4, 2)]
    assert np.divide(starts, strip.bounding_box()["width"]) == pytest.approx([2 / 4, 3 / 4], abs=0.02)

    shown.get_by_label("Index along B").press("ArrowRight")
    assert readout(shown).startswith("y[3, 1, 5]")
    assert painted(shown, "level2") and not painted(shown, "level4") and not painted(shown, "mark")
    shown.get_by_label("Index along B").click(position={"x": strip.bounding_box()["width"] * 0.22, "y": 9})
    assert readout(shown).startswith("y[0, 1, 5]")
    shown.get_by_label("How B is drawn").select_option("down")
    assert painted(shown, "level2") and painted(shown, "level4")
    for key in ("ArrowDown", "Shift+ArrowLeft"):
        shown.press("#panels", key)
    assert readout(shown).startswith("y[1, 1, 0]")
    shown.get_by_role("button", name="Go to the worst element").press("Enter")
    assert readout(shown).startswith("y[2, 1, 5]")

    shown.get_by_label("as found").press("ArrowRight")
    assert readout(shown) == "y[1] expected 1 actual NaN budget ± 0.13 wrong"
    assert painted(shown, "level5", "actual") and not painted(shown, "level5", "expected")


def test_a_periodic_fault_shows_as_stripes_in_light_and_dark(opened):
    shown = opened(picture((3, 4096), (np.s_[:, 15::16], 20)))
    shown.emulate_media(color_scheme="dark")
    shown.evaluate("new Promise(requestAnimationFrame)")
    assert len(painted(shown, "level3")["xs"]) == len(painted(shown, "level3", "map")["xs"]) == 8
    assert "modulo 128" in shown.inner_text("#map")
    shown.get_by_role("button", name="Zoom in").click()
    assert len(painted(shown, "level3")["xs"]) == 4


def test_values_of_every_dtype_are_exact(opened):
    pairs = dict.fromkeys(dtypes.NAMES, (3, 2)) | {"bool": (True, False), "int64": (-(2**62) - 1, 2)}
    pairs |= {
        "uint64": (2**64 - 1, 2),
        "float64": (0.1 + 0.2, 2),
        "float16": (-np.inf, 2),
        "float32": (0.1, 2),
    }
    pictures = []
    for name, pair in pairs.items():
        actual, expected = (np.array(value, dtypes.to_numpy(name)) for value in pair)
        pictures.append(Picture(name, Comparison("y", actual, dtypes.widen(expected), np.zeros(()))))
    shown = opened(*pictures)
    for name, (actual, expected) in pairs.items():
        shown.get_by_label(name, exact=True).dispatch_event("click")
        assert readout(shown).lower().startswith(f"y[] expected {expected} actual {actual} budget".lower())


def test_a_large_result_is_cut_around_its_worst_element_and_says_so(opened):
    large = picture((3, 700, 1000), ((2, 699, 400), 20), ((0, 0, 0), 2), axes="BND")
    wide = replace(large.comparison, actual=large.comparison.actual.astype(np.float64))
    assert len(page(replace(BARE, pictures=[replace(large, comparison=wide)]))) < 6e6
    shown = opened(large)
    assert readout(shown).startswith("y[2, 699, 400] expected 1 actual 3.5")
    note = shown.inner_text("#left-out")
    assert "N from 572 to 699 and D from 256 to 511" in note and "1 of the 2 that are wrong" in note
    assert "98,304 elements" in note and MOST_ELEMENTS >= 98304 and painted(shown, "level2", "map")


def test_the_source_is_marked_and_folded_and_suspects_link_to_it(opened):
    source = "".join(f"line {number}\x0c\r\n" for number in range(1, 201))
    first, last, gone = (
        Line("/a/k.py", 50, "line 50", last=51),
        Line("/a/k.py", 150),
        Line("/b/k.py", 9, "kept"),
    )
    causes = Causes(
        events=[Event("wrote y[3]", last, "add", "thread 1"), Event("read y[3]", gone, "add", "thread 2")],
        suspects=[Suspect(last, ["the first NaN"]), Suspect(first, ["padding", "overflow"])],
        chain=[Link(first, "add", "address", "at", "0 to 63", trips=1200)],
    )
    shown = opened(causes=causes, sources={"/a/k.py": source}, nearest_pass="N=64 in place of 65")
    assert not shown.locator("#pictures, script").count() and "N=64" in shown.inner_text("#failure")
    assert "k.py:9 thread 2 of add read y[3]" in shown.inner_text("#events")
    numbers = [text.split()[1] for text in shown.locator(".row code:visible").all_inner_texts()[:-1]]
    assert numbers == [f"{number}\\x0c" for number in (*range(47, 55), *range(147, 154))]
    assert shown.locator(".row.suspect").count() == 3 and "kept" in shown.locator(".row").last.inner_text()
    shown.get_by_role("link", name="k.py:50-51").press("Enter")
    row = " ".join(shown.inner_text(":target").split())
    assert row.endswith("line 50\\x0c at = 0 to 63 last of 1,200 trips address")
    assert shown.inner_text(":target .rank") == "2"
    shown.get_by_text("lines 55 to 146").press("Enter")
    assert shown.get_by_text("line 100").is_visible()

    long = page(replace(BARE, causes=causes, sources={"/a/k.py": source * 500}))
    assert "lines 154 to 100000 are left out" in long and len(long) < 30_000


def test_a_failure_without_causes_has_its_picture_and_says_what_is_unknown(opened):
    shown = opened(picture((5,), (1, 2)), picture((0, 2)), causes=Causes(unknown=["which line stored it"]))
    assert shown.locator("#failure .case p").all_inner_texts() == [*map(str.strip, str(CASE).split("\n"))]
    assert shown.inner_text("#unknown") == "which line stored it" and painted(shown, "level2")
    assert not shown.locator("#source, #suspects, #events").count()


def test_text_stays_text_and_fits_a_phone(show):
    text, line = HOSTILE, Line(HOSTILE, 2, HOSTILE)
    case = replace(CASE, verdict=failed("mismatch", text, where=text), shapes={text: (2,)}, replay=text)
    drawn = picture((2, 900), ((0, 1), 2), axes=[text, text], title=text)
    explanation = Explanation(
        Header(text, text, text, text, "cuda", text, {}),
        case,
        replace(case, dtype=text),
        text,
        Causes([Event(text, line, text, text)], [Suspect(line, [text])], [Link(line, *[text] * 4)], [text]),
        [replace(drawn, comparison=replace(drawn.comparison, name=text))],
        {text: f"{text}\n{text}\n{text}"},
    )
    content, spelt = page(explanation), visible(text)
    assert "default-src &#39;none&#39;" in content and "unsafe" not in content
    # Without its content security policy, so that the escaping alone is tested.
    shown = show(content.replace("Content-Security-Policy", "x-none").encode())
    assert shown.locator("img, [onerror]").count() == 0 and shown.locator("script").count() == 2
    assert shown.title().startswith(spelt) and shown.locator(".row code").all_text_contents() == [spelt] * 3
    fields = "h1 .case .passes .reasons #events #unknown #choice #readout #axes #layout .notes"
    for selector in fields.split():
        assert spelt in shown.text_content(selector), selector
    assert shown.text_content("main").replace("\n", "").replace("\xa0", "").isprintable()
    shown.set_viewport_size({"width": 380, "height": 800})
    shown.evaluate("new Promise(requestAnimationFrame)")
    assert shown.evaluate("document.documentElement.scrollWidth") <= 380 and painted(shown, "level2")
