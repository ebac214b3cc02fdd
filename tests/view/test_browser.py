"""The report in a real browser, as a reader meets it."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from rackfabric import write_report
from rackfabric.base.units import format_size, format_time

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
HOSTILE = '</script><img src=x onerror="window.ran=1"><b>{{7*7}}%{x}'
SMALL = {"racks": 2, "rack.gpus": 4}
SCENARIOS = {
    "sweep": {
        "cluster": SMALL | {"fail": ["rack1/gpu2/nic1"]},
        "bench": [{"collective": "all-to-all", "sizes": "1MiB:1GiB:4", "label": HOSTILE}],
    },
    "timed": {
        "cluster": SMALL | {"racks": 4, "halls.count": 2},
        "job": [
            {
                "name": HOSTILE,
                "steps": [{"name": HOSTILE, "compute": "6 ms"}, {"collective": "all-to-all", "size": "2 GB"}],
            }
        ],
        "fault": [{"fail": "rack3/gpu1/link7", "at": "7 ms"}],
    },
    "plan": {
        "cluster": SMALL,
        "job": [{"name": HOSTILE, "steps": [{"collective": "all-to-all", "size": "1 GB"}]}],
        "vary": {"scale_out.nics_per_gpu": [1, 2, 3]},
        "plan": {"time": "4 ms", "contenders": 0},
    },
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Return a function that opens a report, and gives the page, its results and whatever went wrong."""
    root = tmp_path_factory.mktemp("reports")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)

        def open_report(name, width=1200):
            if not (path := root / name / "report.html").exists():
                write_report(SCENARIOS[name] | {"title": HOSTILE}, root / name)
            page, troubles = browser.new_page(viewport={"width": width, "height": 900}), []
            page.set_default_timeout(20_000)
            page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
            page.on("pageerror", lambda error: troubles.append(str(error)))
            page.on("request", lambda asked: asked.url != path.as_uri() and troubles.append(asked.url))
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-ready]")
            return page, json.loads(Path(path.parent, "results.json").read_text()), troubles

        yield open_report
        browser.close()


def hovered(page, point):
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return page.wait_for_selector(".hovertext").text_content()


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.slow
def test_on_a_phone_it_works_offline_keeps_names_as_text_and_does_not_scroll_sideways(opened, name):
    page, _, troubles = opened(name, width=400)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details:not([open])").count() == 0 < page.locator(".chart svg").count()
    assert page.inner_text("h1") == HOSTILE
    assert page.evaluate("[window.ran, document.querySelectorAll('img[src=x]').length]") == [None, 0]
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    cut_off = """[...document.querySelectorAll('.annotation-text, .xtitle')].filter((text) => {
        const [own, panel] = [text, text.closest('.panel')].map((part) => part.getBoundingClientRect());
        return text.textContent.length < 40 && (own.right > panel.right + 1 || own.left < panel.left - 1);
    }).map((text) => text.textContent)"""
    assert page.evaluate(cut_off) == []
    assert troubles == []


@pytest.mark.slow
def test_a_sweeps_hover_gives_the_stored_time_and_its_series_can_be_hidden(opened):
    page, results, troubles = opened("sweep")
    panel, result = page.locator("#plot-sweep .panel").nth(1), results["results"][3]
    text = hovered(page, panel.locator(".scatterlayer .point").nth(3))
    assert format_time(result["time_s"]) in text and format_size(result["size_bytes"]) in text
    assert "</script><img" in text
    panel.locator(".legendtoggle").first.click()
    panel.locator(".scatterlayer .point").first.wait_for(state="detached")
    assert troubles == []


@pytest.mark.slow
def test_a_plan_leads_with_its_choice_and_each_design_has_its_time_on_hover(opened):
    page, results, _ = opened("plan")
    assert (
        "is 2 NICs per GPU, at $" in (lead := page.inner_text(".finding")) and "runner-up is 3 NICs" in lead
    )
    text = hovered(
        page, page.locator("#plot-pareto .scatterlayer .trace:has(.point)").first.locator(".point").first
    )
    assert "B: 2 NICs per GPU" in page.inner_text("#plot-pareto")
    assert "2 NICs per GPU" in text and f"{results['chosen']['time_s'] * 1e3:.6g}" in text


@pytest.mark.slow
def test_tables_sort_by_value_whatever_the_unit(opened):
    page, results, _ = opened("sweep")
    for _ in range(2):
        page.locator("th", has_text="size").first.click()
    cells = page.locator("table").first.locator("td:first-child").all_inner_texts()
    assert cells == [format_size(result["size_bytes"]) for result in reversed(results["results"])]


def follow_the_damage(page, depth):
    for _ in range(depth):
        page.locator("#map button.damaged").first.click()
    return page.locator("#map nav button").all_inner_texts(), page.locator("#map .damaged").all_inner_texts()


@pytest.mark.slow
def test_the_map_opens_down_to_a_failed_link(opened):
    page, _, _ = opened("sweep")
    assert follow_the_damage(page, 3) == (["the cluster", "racks", "rack1", "gpu2"], ["nic1\ndead"])


@pytest.mark.slow
def test_the_map_follows_the_time_slider(opened):
    page, results, troubles = opened("timed")
    page.locator("#map input").fill("0")
    assert page.locator("#map .damaged").count() == 0
    assert set(page.locator("#map .tile b").all_inner_texts()) == {"0%"}  # It computes at first.
    page.locator("#map input").fill("23")
    assert "0%" not in page.locator("#map .tile b").all_inner_texts()
    assert follow_the_damage(page, 3) == (["the cluster", "hall 1", "rack3", "gpu1"], ["link7\ndead"])
    step = results["jobs"][0]["steps"][1]
    assert format_time(step["time_s"]) in hovered(
        page, page.locator("#plot-timeline .panel").first.locator(".point").last
    )
    assert troubles == []
