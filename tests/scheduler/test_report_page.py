"""How the page of `plan.report` behaves in a real browser."""

import json
import os
import re

import numpy as np
import pytest

import scheduler
from scheduler.ir import Record
from tests.scheduler.test_report import (
    budgeted,
    chain,
    checkpointed,
    deep_network,
    digits,
    in_arena,
    nested_loops,
    with_merges,
    with_records,
)
from tests.support import browser

# WebDriver's codes for keys.
TAB, ENTER, ESCAPE, PAGE_DOWN, END, RIGHT = "\ue004", "\ue007", "\ue00c", "\ue00f", "\ue010", "\ue014"
AWKWARD_NAMES = [
    "</script><img src=x onerror=document.title=1>",
    "<!--<script>",
    "\"'`&amp;\\",
    "{{x}} $1 $& $data ${script}",
    "größe 重み 😀\u2028",
    "lone \ud800",
    "__proto__",
    "long" * 100,
]


class Page:
    """Points and looks as a person would, knowing nothing of the page's scripts."""

    def __init__(self, chromium, path):
        self.chromium, self.path = chromium, path

    def open(self, plan, **screen):
        self.plan = plan
        plan.report(self.path)
        browser.show(self.chromium, self.path, **screen)

    def find(self, selector):
        return self.chromium.find_element("css selector", selector)

    def texts(self, selector):
        """Through JSON, since WebDriver cannot carry a lone surrogate."""
        script = "return JSON.stringify([...document.querySelectorAll(arguments[0])].map(e => e.textContent))"
        return json.loads(self.chromium.execute_script(script, selector))

    def card(self):
        if not self.find("#details").is_displayed():
            return None
        facts = dict(zip(self.texts("#details dt"), self.texts("#details dd"), strict=True))
        return facts | {"name": self.texts("#details h3")[0], "records": self.texts("#details .records li")}

    def ticks(self, axis):
        """The value of each label of the chart, and where on the screen its middle is."""
        browser.wait_for_paint(self.chromium)
        script = """return [...document.querySelectorAll(arguments[0])].map(label => {
            const box = label.getBoundingClientRect();
            return [label.textContent, box.x + box.width / 2, box.y + box.height / 2] })"""
        units = {"": 1, "B": 1, "KiB": 2**10, "MiB": 2**20}
        for text, x, y in self.chromium.execute_script(script, f"#chart .{axis} span"):
            number, _, unit = text.partition(" ")
            yield float(number) * units[unit], x if axis == "time" else y

    def place(self, command, address):
        """Where the axes' labels say that this is."""
        lines = [np.polyfit(*zip(*self.ticks(axis), strict=True), 1) for axis in ("time", "address")]
        return float(np.polyval(lines[0], command)), float(np.polyval(lines[1], address))

    def middle(self, buffer):
        return self.place((buffer.start + buffer.end - 1) / 2, buffer.offset + buffer.nbytes / 2)

    def mouse(self, kind, x, y, **more):
        self.chromium.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": kind, "x": x, "y": y, **more})
        browser.wait_for_paint(self.chromium)

    def hover(self, buffer):
        self.mouse("mouseMoved", *self.middle(buffer))
        return self.card()

    def drag(self, start, end):
        for kind, point in (("mousePressed", start), ("mouseMoved", end), ("mouseReleased", end)):
            self.mouse(kind, *point, button="left", clickCount=1)

    def colour(self, x, y):
        script = """const [canvas, x, y] = arguments, box = canvas.getBoundingClientRect();
            return [...canvas.getContext("2d").getImageData(x - box.x, y - box.y, 1, 1).data]"""
        return self.chromium.execute_script(script, self.find(".plot"), x, y)

    def press(self, *keys):
        """They go to whatever has the focus."""
        for key in keys:
            self.chromium.switch_to.active_element.send_keys(key)
        browser.wait_for_paint(self.chromium)

    def search(self, text):
        """Gives the names of the buffers that match."""
        self.find("#search").clear()
        self.find("#search").send_keys(text)
        return self.texts("#matches .link")

    def card_covers(self):
        """The chart, controls and cells that the card overlaps."""
        script = """const card = document.querySelector("#details"), a = card.getBoundingClientRect();
            return [...document.querySelectorAll("canvas, button, input, summary, td")].filter(each => {
                const b = each.getBoundingClientRect(), isOwn = card.contains(each) || each.contains(card);
                const overlaps = a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
                return overlaps && !isOwn && each.checkVisibility() })"""
        return self.chromium.execute_script(script)

    def scrolls_sideways(self):
        root = self.find("html")
        return root.get_property("scrollWidth") > root.get_property("clientWidth")

    def unfold(self):
        self.chromium.execute_script("document.querySelectorAll('details').forEach(d => d.open = true)")


@pytest.fixture(scope="module")
def chromium():
    if reason := browser.why_no_browser():
        (pytest.fail if os.environ.get("PYKERNELS_NEEDS_BROWSER") else pytest.skip)(reason)
    with browser.started() as started:
        yield started


@pytest.fixture
def page(chromium, tmp_path):
    yield Page(chromium, tmp_path / "plan.html")
    # Script errors are logged, and so is anything that the page's security policy blocks.
    assert [entry for entry in chromium.get_log("browser") if entry["level"] == "SEVERE"] == []


def test_choosing_a_layer_lists_only_its_buffers(page):
    p = scheduler.Program()
    x = p.input("x", (16, 16), "float32")
    p.output("y", p.matmul(p.matmul(x, x, name="1"), p.matmul(x[:, :8].T, x, name="11").T))
    page.open(scheduler.compile(p))
    page.find("#layers .link").click()
    assert page.texts("#matches .link") == ["1"]


def test_collapsing_a_section_frees_the_card_in_it(page):
    page.open(scheduler.compile(chain(5)))
    for selector in "#all summary", "#all .link", "#all summary":
        page.find(selector).click()
        browser.wait_for_paint(page.chromium)
    buffer = next(b for b in in_arena(page.plan) if b.role == "temporary")
    page.chromium.execute_script("arguments[0].scrollIntoView({block: 'center'})", page.find(".plot"))
    assert page.hover(buffer)["name"] == buffer.name


def test_hovering_describes_each_buffer(page, device):
    page.open(device.compile(chain(5)))
    assert page.texts("#summary")[0].startswith(f"Compiled for {page.plan.device}.")
    for buffer in (b for b in in_arena(page.plan) if b.role == "temporary"):
        card = page.hover(buffer)
        first, last = page.plan.commands[buffer.start], page.plan.commands[buffer.end - 1]
        assert (card["name"], card["kind"]) == (buffer.name, "forward value")
        assert (card["layer"], card["line"]) == (first.name, first.source)
        assert card["shape, type"] == f"{first.out.buffer.shape} float32"
        assert card["bytes"].startswith(f"{buffer.nbytes:,}")
        assert card["offset"] == f"{buffer.offset:,}"
        assert card["lifetime"] == f"commands {buffer.start} to {buffer.end - 1}"
        assert card["first written"] == f"{first} (command {buffer.start}, {first.name}, {first.source})"
        assert card["last used"].startswith(repr(last))
    page.mouse("mouseMoved", 5, 5)
    assert page.card() is None


def test_the_peak_is_marked_and_listed(page):
    page.open(plan := scheduler.compile(digits()))
    live = [[b for b in in_arena(plan) if b.start <= at < b.end] for at in range(len(plan.commands))]
    peak = max(range(len(live)), key=lambda at: sum(b.nbytes for b in live[at]))
    red, green, _, _ = page.colour(*page.place(peak, 1.05 * plan.memory.arena))
    assert red > green + 10
    if (more := page.find("#peak .table > button")).is_displayed():
        more.click()
    outside = [b for b in plan.buffers if b.role in ("state", "constant", "output")]
    assert sorted(page.texts("#peak .link")) == sorted(b.name for b in live[peak] + outside)
    page.find("#layers .link").click()
    assert page.find("#search").get_property("value") == page.texts("#layers .link")[0] == "block0.first"
    assert "block0.first.velocity" in page.texts("#matches .link")
    assert repr(plan.commands[peak]) in page.texts("#peak p")[1]


def test_what_is_outside_the_arena_and_the_explanation(page):
    page.open(plan := scheduler.compile(digits()))
    assert page.texts("#parts td:first-child")[:2] == ["Weights and other state", "Optimizer state"]
    assert "outputs 4 B" in page.texts("#parts p")[0]
    assert page.search("input") == ["images", "labels", "rate"]
    assert not page.find("#budget").is_displayed()
    assert not page.find("#explanation pre").is_displayed()
    page.find("#explanation summary").click()
    assert page.find("#explanation pre").is_displayed()
    assert page.texts("#explanation pre") == [plan.explain()]


def test_records_are_listed_and_a_buffer_shows_its_own(page):
    done = Record("fuse", "two became one", "net.py:3")
    refused = Record("merge", "v2 lives in v1", "net.py:7", "v1 is still needed", ("v1", "v2"))
    page.open(with_records(scheduler.compile(chain(5)), done, refused))
    assert page.texts("#passes summary") == ["fuse: 1 done, 0 refused", "merge: 0 done, 1 refused"]
    assert page.texts("#passes td:first-child div div") == ["done", "fuse", "refused", "merge"]
    assert page.texts("#passes .change > *") == [
        *("two became one", "net.py:3", ""),
        *("v2 lives in v1", "net.py:7", "v1 is still needed"),
    ]
    buffers = {buffer.name: buffer for buffer in page.plan.buffers}
    (shown,) = page.hover(buffers["v1"])["records"]
    assert all(part in shown for part in ("merge refused", "net.py:7", "because v1 is still needed"))
    assert page.hover(buffers["v3"])["records"] == []


def test_the_keyboard_reaches_every_buffer(page):
    page.open(scheduler.compile(chain(5)))
    ordered = sorted(in_arena(page.plan), key=lambda b: (b.start, b.offset))
    for buffer in ordered:
        page.find(".plot").send_keys(RIGHT)
        assert page.card()["name"] == buffer.name
    page.find(".plot").send_keys(ESCAPE)
    assert page.card() is None
    page.find(".plot").send_keys(END)
    assert page.card()["name"] == ordered[-1].name


def test_tab_reaches_and_leaves_every_control(page):
    page.open(scheduler.compile(with_merges()))
    script = """window.controls = [...document.querySelectorAll("input, button, summary, [tabindex='0']")]
        .filter(each => each.checkVisibility());
        window.visited = [];
        addEventListener("focusin", event => visited.push(controls.indexOf(event.target)));
        return controls.length"""
    count = page.chromium.execute_script(script)
    page.press(TAB * count)
    assert page.chromium.execute_script("return visited") == list(range(count))


def test_a_row_is_opened_and_left_by_keys(page):
    page.open(scheduler.compile(digits()))
    (row := page.find("#peak .link")).send_keys(ENTER)
    assert page.card()["name"] == row.text
    before = page.chromium.execute_script("return scrollY")
    page.press(PAGE_DOWN)
    assert page.chromium.execute_script("return scrollY") > before
    page.press(TAB, ESCAPE)
    assert (page.card(), page.chromium.switch_to.active_element) == (None, row)
    page.press(ENTER, TAB, ENTER)  # Show in the chart.
    assert (page.card()["name"], page.chromium.switch_to.active_element) == (row.text, page.find(".plot"))
    page.press("/", "shrink.bias.velocity")
    assert page.texts("#matches .link") == ["shrink.bias.velocity"]


def test_the_chosen_buffer_fits_the_view(page):
    p = scheduler.Program()
    small = p.exp(p.input("x", (1, 4), "float32"), name="small")
    large = p.matmul(p.input("y", (2**14, 1), "float32"), small, name="large")
    p.output("z", p.matmul(large.T, large))
    page.open(scheduler.compile(p, optimize=False))
    plot = page.find(".plot").rect
    for buffer in sorted(in_arena(page.plan), key=lambda b: (b.start, b.offset))[:2]:
        page.find(".plot").send_keys(RIGHT)
        bottom, top = (page.place(0, buffer.offset + edge)[1] for edge in (0, buffer.nbytes))
        assert plot["y"] - 2 <= top < bottom - 1 <= plot["y"] + plot["height"] + 1
    assert page.card()["name"] == "large"


@pytest.mark.parametrize("width", [1280, 700])
def test_the_card_covers_nothing(page, width):
    page.open(scheduler.compile(with_merges()), width=width)
    page.find("#peak td").click()
    assert (page.card()["name"], page.card_covers()) == (page.texts("#peak .link")[0], [])
    page.find(".plot").send_keys(RIGHT)
    assert (page.card()["name"], page.card_covers()) == ("scores", [])


def test_the_budget_and_its_cost(page):
    plan, plain = budgeted()
    page.open(plan)
    before, after = (sum(c.row.cost(c) for c in each.commands) for each in (plain, plan))
    *_, budget, without, cost, _ = page.texts("#figures dd")
    assert float(budget.removesuffix(" KiB")) == pytest.approx(plain.memory.total * 2 // 3 / 1024, abs=0.1)
    assert float(without.split()[0]) == pytest.approx(plain.memory.total / 1024, abs=0.1)
    assert float(cost.removesuffix("% more")) == pytest.approx(100 * (after / before - 1), abs=0.1)
    repeated = {c.name for c in plan.commands if c.phase == "forward" and "@" in c.out.buffer.name}
    assert set(page.texts("#budget .link")) == repeated != set()
    _, place, nbytes, _, operations = page.texts("#budget tbody tr:last-child td")
    assert re.fullmatch(r"fc\d+test_report.py:\d+", place)
    assert (nbytes, operations) == ("32 KiB", "262,000")  # 2 * 512 * 16 * 16.
    assert "recomputed value" in page.texts("#legend span")


def test_the_cost_of_checkpoints_is_given_as_a_bound(page):
    page.open(checkpointed())
    assert re.fullmatch(r"up to [\d.]+% more", page.texts("#figures dd")[-2])
    cost, lead = page.texts("#budget > p")
    assert re.match(r"The budget saves [\d.]+ KiB\. A run does up to [\d,]+ more", cost)
    assert lead == "These changes lower the peak."


def test_a_buffer_knows_every_value_that_it_holds(page):
    page.open(scheduler.compile(with_merges()))
    assert [b.name for b in in_arena(page.plan) if b.role == "temporary"] == ["scores"]
    for name in ("shares", "term", "total"):
        assert page.search(name) == ["scores"]
    page.press(ENTER)
    assert sorted(page.texts("#details .merged code")) == ["shares", "term", "total"]
    assert page.texts("#details .values code") == ["matmul", "softmax", "matmul"]


def test_a_search_matches_what_is_shown_and_marks_the_chart(page):
    page.open(scheduler.compile(deep_network()))
    assert 0 < page.find(".plot").rect["y"] - page.find("#search").rect["y"] < 60
    points = [page.middle(next(b for b in page.plan.buffers if b.name == name)) for name in ("fc3", "fc4")]
    assert [page.colour(*point)[3] for point in points] == [255, 255]
    assert page.search(" RELU  fc3 forward ") == ["fc3"]
    browser.wait_for_paint(page.chromium)
    assert [page.colour(*point)[3] > 128 for point in points] == [True, False]
    assert (page.search("absent"), page.texts("#count")) == ([], ["Nothing matches."])


def test_a_notebook_shows_the_page_in_a_sandbox(page):
    p = scheduler.Program()
    x = p.input("x", (16, 16), "float32")
    for name in AWKWARD_NAMES:
        x = p.matmul(x, x, name=name)
    p.output("y", x)
    page.path.write_text(f"<meta charset=utf-8>{scheduler.compile(p)._repr_html_()}", encoding="utf-8")
    browser.show(page.chromium, page.path)
    assert (page.find("iframe").get_attribute("sandbox"), page.texts("img, script")) == ("allow-scripts", [])
    page.chromium.switch_to.frame(0)
    try:
        assert set(AWKWARD_NAMES[:-1]) <= set(page.texts("#all .link"))
        assert not page.find("#explanation").is_displayed()
    finally:
        page.chromium.switch_to.default_content()


def test_a_thousand_buffers_can_be_zoomed_panned_and_found(page):
    page.open(scheduler.compile(chain(1000)))
    assert len(in_arena(page.plan)) >= 1000
    buffer = next(b for b in page.plan.buffers if b.name == "v500")
    whole = list(page.ticks("time"))
    for _ in range(4):
        page.mouse("mouseWheel", *page.middle(buffer), deltaX=0, deltaY=-120, modifiers=2)  # With Ctrl.
    assert np.ptp([value for value, _ in page.ticks("time")]) < 150
    assert page.hover(buffer)["name"] == "v500"

    x, y = page.middle(buffer)
    page.drag((x, y), (x - 100, y))
    assert page.middle(buffer) == pytest.approx((x - 100, y), abs=2)
    assert page.hover(buffer)["name"] == "v500"
    page.find(".reset").click()
    assert list(page.ticks("time")) == whole

    assert page.search("v777 forward") == ["v777"]
    page.find("#matches td").click()
    assert page.card()["name"] == "v777"
    found = next(b for b in page.plan.buffers if b.name == "v777")
    page.find("#details .buttons button").click()  # Show in the chart.
    page.press(ESCAPE)
    assert page.hover(found)["name"] == "v777"


def test_ten_thousand_buffers_make_a_small_document(page):
    p = scheduler.Program()
    x = p.input("x", 64, "float32")
    for number in range(10_001):
        x = p.tanh(x, name=f"v{number}")
    p.output("y", x)
    page.open(scheduler.compile(p, optimize=False))
    assert len(page.texts("main *")) < 1000
    page.find(".plot").send_keys(END)
    assert page.card()["name"] == "v9999"


def test_a_loop_explains_a_long_life(page):
    page.open(scheduler.compile(nested_loops()))
    carried = next(b for b in page.plan.buffers if b.name == "w")
    assert "every round of a loop" in page.hover(carried)["lifetime"]


@pytest.mark.parametrize("commands", [0, 1, 2])
def test_an_empty_arena(page, commands):
    p = scheduler.Program()
    if commands:
        x = p.input("x", (0, 4), "float32")
        p.output("y", p.exp(x if commands == 1 else p.tanh(x)))
    page.open(scheduler.compile(p, optimize=False))
    assert page.texts("#peak p")[-1] == "The arena is empty."
    assert not re.search("NaN|undefined|Infinity|null", page.texts("main")[0])


def test_names_stay_text(page):
    p = scheduler.Program()
    x = p.input("x", (16, 16), "float32")
    for name in AWKWARD_NAMES:
        x = p.matmul(x, x, name=name)
    p.output(AWKWARD_NAMES[0], x @ x)
    records = [Record(name, name, name, name, (name,)) for name in AWKWARD_NAMES]
    page.open(plan := with_records(scheduler.compile(p), *records), width=360)
    page.unfold()
    for buffer in sorted(in_arena(plan), key=lambda b: (b.start, b.offset)):
        page.find(".plot").send_keys(RIGHT)
        card = page.card()
        assert card["name"] == buffer.name
        assert buffer.name not in AWKWARD_NAMES or card["records"][0].count(buffer.name) == 4
    assert page.texts("#passes summary b") == AWKWARD_NAMES
    assert page.texts("#explanation pre") == [plan.explain()]
    assert (page.chromium.title, page.texts("img"), len(page.texts("script"))) == ("Memory plan", [], 2)
    assert not page.scrolls_sideways()


def test_a_phone_can_tap_a_buffer(page):
    page.open(scheduler.compile(digits()), width=360, height=740)
    page.unfold()
    page.chromium.execute_script("arguments[0].scrollIntoView()", page.find("#chart"))
    buffer = max(in_arena(page.plan), key=lambda b: b.nbytes * (b.end - b.start))
    x, y = page.middle(buffer)
    for kind, points in (("touchStart", [{"x": x, "y": y}]), ("touchEnd", [])):
        page.chromium.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    browser.wait_for_paint(page.chromium)
    assert page.card()["name"] == buffer.name
    card = page.find("#details").rect
    assert 0 <= card["x"] < card["x"] + card["width"] <= 360
    assert not page.scrolls_sideways()
    page.find("#details .buttons button").click()
    assert page.card() is None


def test_dark_mode_reaches_the_charts(page):
    plan, brightness = scheduler.compile(chain(5)), {}
    for scheme in ("light", "dark"):
        page.open(plan, scheme=scheme)
        brightness[scheme] = sum(page.colour(*page.middle(in_arena(plan)[0])))
    assert brightness["dark"] < brightness["light"] - 100
