"""`plan.report`: what it says, and how the page behaves in a real browser."""

import json
import os
import re
from dataclasses import replace

import numpy as np
import pytest

import scheduler
from examples import train_digits
from scheduler.ir import Record
from scheduler.report import contents as report
from tests.support import browser

ESCAPE, END, RIGHT, TAB = "\ue00c", "\ue010", "\ue014", "\ue004"  # WebDriver's codes for keys.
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


def contents(plan):
    return report.contents(plan._compiled, plan.device)


def chain(length):
    """Each product needs the last and an earlier one, so no pass can drop, fuse or merge them."""
    rng, p = np.random.default_rng(0), scheduler.Program()
    values = [p.input("x", (64, 64), "float32")]
    for number in range(length):
        earlier = values[-1 - rng.integers(min(len(values), 12))]
        rows, depth = rng.integers(16, 65), len(earlier)
        values.append(p.matmul(values[-1].T[:rows, :8], earlier[depth - 8 :], name=f"v{number}"))
    p.output("y", values[-1] @ values[-1].T)
    return p


def nested_loops():
    p = scheduler.Program()
    x = p.input("x", (32, 32), "float32")
    v, w = p.exp(x, name="v"), p.matmul(x, x, name="w")
    with p.loop(100):
        t = p.matmul(v, w, name="t")
        with p.loop(3) as inner:
            inner.exit_if(t[0, 0] > 1)
            t += t @ t
        p.tanh(t, out=v)
    p.output("y", p.sum(v))
    return p


def digits():
    return train_digits.training_program(train_digits.initial_weights(np.random.default_rng(0)))


def in_arena(plan):
    return [buffer for buffer in plan.buffers if buffer.offset is not None]


def with_records(plan, *records):
    plan._compiled = plan._compiled._replace(listing=replace(plan._compiled.listing, records=records))
    return plan


# Without a browser.


@pytest.mark.parametrize("program", [lambda: chain(20), nested_loops])
def test_before_is_the_unoptimised_plan_less_its_workspace(program):
    before = contents(scheduler.compile(program()))["before"]
    plain = [b for b in scheduler.compile(program(), optimize=False).buffers if b.role != "workspace"]
    assert [{key: b[key] for key in vars(plain[0])} for b in before["buffers"]] == list(map(vars, plain))


@pytest.mark.parametrize("program", [digits, nested_loops])
def test_the_peak_is_the_lower_bound(program, device):
    plan = device.compile(program())
    assert max(contents(plan)["after"]["live"]) == plan.memory.lower_bound


def test_a_loop_shows_its_exits():
    plan = scheduler.compile(nested_loops())
    at = [command.op for command in plan.commands].index("exit_if")
    assert [(each["rounds"], each["exits"]) for each in contents(plan)["after"]["loops"]] == [
        (3, [at]),
        (100, []),
    ]


def test_namesakes_keep_their_own_shapes():
    p = scheduler.Program()
    p.output("x", p.sum(p.input("x", (3, 5), "float32"), axis=0))
    buffers = contents(scheduler.compile(p))["after"]["buffers"]
    types = {b["role"]: b["type"] for b in buffers if b["name"] == "x"}
    assert types == {"input": "(3, 5) float32", "output": "(5,) float32"}


def test_the_page_is_one_file_and_always_the_same(tmp_path):
    for name in ("a.html", "b.html"):
        scheduler.compile(nested_loops()).report(str(tmp_path / name))
    first, second = (path.read_text(encoding="utf-8") for path in tmp_path.iterdir())
    assert first == second
    assert not re.search(r"https?:|\bsrc=|\bhref=|url\(|@import", first)


def test_a_plan_too_large_to_run_has_a_report(tmp_path):
    p = scheduler.Program()
    y = p.exp(p.input("x", (2**20, 2**20), "float32"))
    p.output("y", p.sum(y, axis=0) + p.sum(y, axis=1))
    scheduler.compile(p).report(tmp_path / "plan.html")
    assert str(2**42) in (tmp_path / "plan.html").read_text(encoding="utf-8")


def test_bad_paths(tmp_path):
    plan = scheduler.compile(chain(2))
    with pytest.raises(TypeError, match="report: path is a int"):
        plan.report(1)
    with pytest.raises(FileNotFoundError, match=r"report: .*absent"):
        plan.report(tmp_path / "absent" / "plan.html")
    assert not list(tmp_path.iterdir())


# In a browser.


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
        return facts | {"name": self.texts("#details h3")[0], "records": self.texts("#details p")}

    def ticks(self, axis):
        """The value of each label of the planned chart, and where on the screen its middle is."""
        browser.wait_for_paint(self.chromium)
        script = """return [...document.querySelectorAll(arguments[0])].map(label => {
            const box = label.getBoundingClientRect();
            return [label.textContent, box.x + box.width / 2, box.y + box.height / 2] })"""
        units = {"": 1, "B": 1, "KiB": 2**10, "MiB": 2**20}
        for text, x, y in self.chromium.execute_script(script, f"#after .{axis} span"):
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
        return self.chromium.execute_script(script, self.find("#after .plot"), x, y)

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


def test_hovering_describes_each_buffer(page):
    page.open(scheduler.compile(chain(5)))
    for buffer in (b for b in in_arena(page.plan) if b.role == "temporary"):
        card = page.hover(buffer)
        first, last = page.plan.commands[buffer.start], page.plan.commands[buffer.end - 1]
        assert (card["name"], card["role"]) == (buffer.name, "temporary")
        assert card["shape, type"] == f"{first.out.buffer.shape} float32"
        assert card["bytes"].startswith(f"{buffer.nbytes:,}")
        assert card["offset"] == f"{buffer.offset:,}"
        assert card["lifetime"] == f"commands {buffer.start} to {buffer.end - 1}"
        assert card["first written"] == f"{first} (command {buffer.start}, {first.source})"
        assert card["last used"].startswith(repr(last))
    page.mouse("mouseMoved", 5, 5)
    assert page.card() is None


def test_the_peak_is_marked_and_listed(page):
    page.open(plan := scheduler.compile(digits()))
    live = [[b for b in in_arena(plan) if b.start <= at < b.end] for at in range(len(plan.commands))]
    peak = max(range(len(live)), key=lambda at: sum(b.nbytes for b in live[at]))
    red, green, _, _ = page.colour(*page.place(peak, 1.05 * plan.memory.arena))
    assert red > green + 10
    if (more := page.find("#peak button")).is_displayed():
        more.click()
    assert sorted(page.texts("#peak td:first-child")) == sorted(b.name for b in live[peak])
    assert repr(plan.commands[peak]) in page.texts("#peak p")[1]


def test_what_is_outside_the_arena_and_the_explanation(page):
    page.open(plan := scheduler.compile(digits()))
    assert page.texts("#outside summary b") == ["Inputs", "Outputs", "State", "Constants"]
    assert page.texts("#outside details:first-of-type td:first-child") == ["images", "labels", "rate"]
    assert not page.find("#explanation pre").is_displayed()
    page.find("#explanation summary").click()
    assert page.find("#explanation pre").is_displayed()
    assert page.texts("#explanation pre") == [plan.explain()]


def test_records_are_listed_and_a_buffer_shows_its_own(page):
    done = Record("fuse", "two became one", "net.py:3")
    refused = Record("merge", "v2 lives in v1", "net.py:7", "v1 is still needed", ("v1", "v2"))
    page.open(with_records(scheduler.compile(chain(5)), done, refused))
    assert page.texts("#passes summary") == ["fuse: 1 done, 0 refused", "merge: 0 done, 1 refused"]
    assert page.texts("#passes td:first-child") == ["done", "refused"]
    assert page.texts("#passes td div > *") == [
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
        page.find("#after .plot").send_keys(RIGHT)
        assert page.card()["name"] == buffer.name
    page.find("#after .plot").send_keys(ESCAPE)
    assert page.card() is None
    page.find("#before .plot").send_keys(END)
    assert page.card()["name"] == "v4"
    page.find("#same-scale").send_keys(TAB)
    assert page.card()["name"] == page.texts("#peak td")[0]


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
    page.find("#after .reset").click()
    assert list(page.ticks("time")) == whole

    page.find("#buffers summary").click()
    page.find("#buffers input").send_keys("v777")
    assert page.texts("#buffers td:first-child") == ["v777"]
    page.find("#buffers td").click()
    assert page.card()["name"] == "v777"
    found = next(b for b in page.plan.buffers if b.name == "v777")
    page.find("#details button").click()
    assert page.hover(found)["name"] == "v777"


def test_ten_thousand_buffers_make_a_small_document(page):
    p = scheduler.Program()
    x = p.input("x", 64, "float32")
    for number in range(10_001):
        x = p.tanh(x, name=f"v{number}")
    p.output("y", x)
    page.open(scheduler.compile(p, optimize=False))
    assert len(page.texts("main *")) < 1000
    page.find("#before .plot").send_keys(END)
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
    assert page.texts("#peak p") == ["Nothing: the arena is empty."]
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
        page.find("#after .plot").send_keys(RIGHT)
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
    page.chromium.execute_script("arguments[0].scrollIntoView()", page.find("#after"))
    buffer = max(in_arena(page.plan), key=lambda b: b.nbytes * (b.end - b.start))
    x, y = page.middle(buffer)
    for kind, points in (("touchStart", [{"x": x, "y": y}]), ("touchEnd", [])):
        page.chromium.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    browser.wait_for_paint(page.chromium)
    assert page.card()["name"] == buffer.name
    card = page.find("#details").rect
    assert 0 <= card["x"] < card["x"] + card["width"] <= 360
    assert not page.scrolls_sideways()
    page.find("#details button").click()
    assert page.card() is None


def test_dark_mode_reaches_the_charts(page):
    plan, brightness = scheduler.compile(chain(5)), {}
    for scheme in ("light", "dark"):
        page.open(plan, scheme=scheme)
        brightness[scheme] = sum(page.colour(*page.middle(in_arena(plan)[0])))
    assert brightness["dark"] < brightness["light"] - 100
