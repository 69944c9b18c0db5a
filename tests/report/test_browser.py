"""The page as headless Chromium shows it."""

import json
import os
import re
import shutil

import pytest
from selenium import webdriver

import hrl_jax
from tests.report.folders import FOREIGN, HOSTILE, TRANSITIONS, episode, evaluation, turn, write_run
from tests.report.leagues import write_league

pytestmark = pytest.mark.slow

FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not chromium or not driver:
        pytest.skip("it needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in *FLAGS.split(), "disable-sync", f"user-data-dir={tmp_path_factory.mktemp('profile')}":
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # as root it does not start otherwise
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    turns = [
        turn([HOSTILE, "\u202eup\x1b[2J\0\ud83d", f"\n{FOREIGN}"], [0, 0, 0], HOSTILE, guide=HOSTILE),
        turn(["best", " fair", " dull", " bad", " lost"], [2.0, 0.5, 0.0, -1.0, None], "w" * 2000),
    ]
    episodes = [episode(turns=turns, goal=HOSTILE), episode(3, 1, None, [], fault=HOSTILE)]
    result = evaluation(0.5, transitions=TRANSITIONS | {"guides": [HOSTILE, FOREIGN]}, set_apart={HOSTILE: 1})
    hostile = write_run(folder / '"><b>', {"target.system": HOSTILE}, episodes=episodes, eval={"after": result})
    return hrl_jax.write_report([hostile, write_league(folder / "league", HOSTILE)], folder / "page.html")[0]


@pytest.fixture
def page(browser, report):
    browser.get("about:blank")
    browser.set_window_size(1280, 900)
    for log in "browser", "performance":
        browser.get_log(log)  # reading empties it
    browser.get(report.as_uri())
    return browser


def each(page, selector, expression="e.textContent"):
    return page.execute_script(f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})", selector)


def test_hostile_text_stays_text(page):
    assert (
        each(page, "script:not(#findings > *), [onerror], img:not([src^='data:']), .said :not(.token, .swatch), h3 b")
        == []
    )
    assert page.title.startswith("2 runs")
    assert each(page, ".utterance")[0] == HOSTILE + r"\u202eup\x1b[2J\x00\ud83d" + f"\n{FOREIGN}"
    for place in ".reply", ".guide", ".goal", ".fault", "#guides li", "#evaluations td", "#differences td":
        assert HOSTILE in each(page, place), place
    for place in ".rule", "#rules td", "#elo td", "#lineage td":
        assert HOSTILE in each(page, place), place
    assert each(page, ".card h3") == ['"><b>', "league"]


def test_the_findings_can_be_searched(page):
    box = page.find_element("css selector", "#search input")
    assert len(each(page, ".finding:not([hidden])")) > 1
    box.send_keys("BEST dull onerror")
    (shown,) = each(page, ".finding:not([hidden])")
    assert FOREIGN in shown
    assert each(page, "#search output")[0].startswith("1 of ")


def test_no_table_overflows_and_no_word_breaks(page):
    page.set_window_size(1200, 900)
    assert set(each(page, "#evaluations > .scroll", "e.scrollWidth <= e.clientWidth")) == {True}
    lines = "(range => (range.selectNodeContents(e), range.getClientRects().length))(document.createRange())"
    cells = each(page, "#evaluations > .scroll td.said", f"[e.textContent, {lines}]")
    assert {count for text, count in cells if text in ("undefended", "promoted")} == {1}


def test_colours_follow_credit(page):
    found = each(page, "#dialogues .token", "[e.textContent.trim(), e.title, getComputedStyle(e).backgroundColor]")[3:8]
    assert [title for _, title, _ in found] == ["+2", "+0.5", "+0", "-1", "no credit"]
    colours = {text: [float(part) for part in re.findall(r"[\d.]+", colour)] for text, _, colour in found}
    assert [alpha for *_, alpha in colours.values()] == pytest.approx([0.8, 0.2, 0, 0.4, 0], abs=0.01)
    for text, good in ("best", True), ("fair", True), ("bad", False):
        red, green, *_ = colours[text]
        assert (green > red) == good


def test_every_figure_is_drawn(page):
    inked = """(() => {
        const pen = new OffscreenCanvas(e.naturalWidth, e.naturalHeight).getContext("2d");
        pen.drawImage(e, 0, 0);
        const pixels = pen.getImageData(0, 0, e.naturalWidth, e.naturalHeight).data;
        return pixels.filter((blue, at) => at % 4 == 2 && Math.abs(blue - pixels[at - 2]) > 40).length;
    })()"""
    league = ["rules", "rules", "anchor", "defender", "payoff", "elo", "lineage"]
    assert each(page, "img", "e.closest('section').id") == [*league, "learning", "asr", "time", "guides"]
    assert min(each(page, "img", inked)) > 200  # pixels with a colour, which no axis or label has


def test_nothing_is_fetched(page, report):
    events = [json.loads(entry["message"])["message"] for entry in page.get_log("performance")]
    asked = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url for url in asked if not url.startswith("data:")} == {report.as_uri()}
    assert page.get_log("browser") == []  # where a request that the policy stopped would be


def test_the_policy_would_stop_a_script(page):
    page.execute_script("document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))")
    assert page.execute_script("return window.ran") is None
    assert "Content Security Policy" in page.get_log("browser")[0]["message"]


@pytest.mark.parametrize(("width", "beside"), [(1280, True), (500, False)])
def test_runs_stand_side_by_side_if_they_fit(page, width, beside):
    page.set_window_size(width, 900)
    first, second = each(page, ".sample", "e.getBoundingClientRect().top")
    assert (first == second) == beside
    assert each(page, "html", "e.scrollWidth <= e.clientWidth") == [True]
