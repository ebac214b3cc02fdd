"""The report in a real browser, as a reader meets it."""

import json
import shutil
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from rackfabric import write_report
from rackfabric.base.units import format_size, format_time

BROWSERS = {
    "chromium": shutil.which("chromium") or shutil.which("chromium-browser"),
    "firefox": shutil.which("firefox-esr") or shutil.which("firefox"),
}
pytestmark = pytest.mark.slow
HOSTILE = '</script><img src=x onerror="window.ran=1"><b>{{7*7}}%{x}'
SMALL = {"racks": 2, "rack.gpus": 4}
SCENARIOS = {
    "sweep": {
        "cluster": SMALL | {"fail": ["rack1/gpu2/nic1"]},
        "bench": [
            {"collective": "all-to-all", "sizes": "1MiB:1GiB:4", "label": HOSTILE},
            {"collective": "all-to-all", "sizes": "1MiB:1GiB:4", "label": "twin"},
        ],
    },
    "timed": {
        "cluster": SMALL | {"racks": 4, "halls.count": 2},
        "job": [
            {
                "name": HOSTILE,
                "steps": [{"name": HOSTILE, "compute": "6 ms"}, {"collective": "all-to-all", "size": "2 GB"}],
            }
        ],
        "fault": [{"fail": "rack3/switch7", "at": "7 ms"}, {"degrade": "rack0/gpu1/nic2=0.5", "at": "8 ms"}],
    },
    "plan": {
        "cluster": SMALL,
        "job": [{"name": HOSTILE, "steps": [{"collective": "all-to-all", "size": "1 GB"}]}],
        "vary": {"scale_out.nics_per_gpu": [1, 2, 3]},
        "plan": {"time": "4 ms", "contenders": 0},
    },
}


def write(name, folder):
    if name in SCENARIOS:
        write_report(SCENARIOS[name] | {"title": HOSTILE}, folder)
        return
    table = folder.with_suffix(".csv")
    if name == "queue":
        table.write_text(
            "submit_s,gpus,duration_s\n" + "".join(f"{60 * n},{4 + n % 5},200\n" for n in range(12))
        )
        write_report({"cluster": SMALL, "queue": {"trace": str(table), "traffic": "none"}}, folder)
    else:
        rows = [
            f'"n[{a},{b}]",all-reduce,16,8GiB,{200 if a == 0 else 470}' for a, b in combinations(range(5), 2)
        ]
        table.write_text("\n".join(["hosts,collective,ranks,size,busbw_gbytes_per_s", *rows]))
        subprocess.run(
            [sys.executable, "-m", "rackfabric", "diagnose", table, "-t", "h100", "--out", folder], check=True
        )


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return tmp_path_factory.mktemp("reports")


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    if not (program := BROWSERS[request.param]):
        pytest.skip(f"{request.param} is not installed")
    with sync_playwright() as playwright:
        channel = "moz-firefox" if request.param == "firefox" else None
        yield (
            launched := getattr(playwright, request.param).launch(channel=channel, executable_path=program)
        )
        launched.close()


@pytest.fixture
def opened(browser, reports):
    """Return a function that opens a report, and gives the page, its results and whatever went wrong."""
    page, troubles = browser.new_page(), []

    def open_report(name, width=1200):
        if not (path := reports / name / "report.html").exists():
            write(name, path.parent)
        page.set_viewport_size({"width": width, "height": 900})
        page.set_default_timeout(30_000)
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(str(error)))
        page.on("request", lambda asked: asked.url.startswith("http") and troubles.append(asked.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page, json.loads(Path(path.parent, "results.json").read_text()), troubles

    yield open_report
    page.close()


def hovered(page, point):
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return page.wait_for_selector(".hovertext").text_content()


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_a_phone_it_works_offline_keeps_names_as_text_and_does_not_scroll_sideways(opened, name):
    page, _, troubles = opened(name, width=400)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details:not([open], .data)").count() == 0 < page.locator(".chart svg").count()
    assert page.inner_text("h1") == HOSTILE
    assert page.evaluate("[window.ran, document.querySelectorAll('img[src=x]').length]") == [None, 0]
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    cut_off = """[...document.querySelectorAll('.annotation-text, .xtitle')].filter((text) => {
        const [own, panel] = [text, text.closest('.panel')].map((part) => part.getBoundingClientRect());
        return text.textContent.length < 40 && (own.right > panel.right + 1 || own.left < panel.left - 1);
    }).map((text) => text.textContent)"""
    assert page.evaluate(cut_off) == []
    assert troubles == []


def test_a_sweeps_hover_gives_the_stored_time_and_its_series_can_be_hidden(opened):
    page, results, troubles = opened("sweep")
    panel, result = page.locator("#plot-sweep .panel").nth(1), results["results"][3]
    text = hovered(page, panel.locator(".scatterlayer .point").nth(3))
    assert format_time(result["time_s"]) in text and format_size(result["size_bytes"]) in text
    assert "</script><img" in text and "twin" in text  # The two curves coincide.

    panel.locator(".legend .traces", has_text="error band").locator(".legendtoggle").click()
    panel.locator(".scatterlayer .js-fill").first.wait_for(state="detached")
    panel.locator(".legend .traces", has_text="twin").press("Enter")
    page.set_viewport_size({"width": 500, "height": 900})
    page.wait_for_function("() => document.querySelectorAll('#plot-sweep .chart')[1].layout.width < 500")
    assert (
        panel.locator(".scatterlayer .point").count(),
        panel.locator(".scatterlayer .js-fill").count(),
    ) == (6, 0)

    panel.locator("summary").press("Enter")
    assert (
        format_time(result["time_s"])
        in panel.locator("tr", has_text=format_size(result["size_bytes"])).first.inner_text()
    )
    assert troubles == []


def test_a_plan_leads_with_its_choice_and_each_design_has_its_time_on_hover(opened):
    page, results, _ = opened("plan")
    assert (
        "is 2 NICs per GPU, at $" in (lead := page.inner_text(".finding")) and "runner-up is 3 NICs" in lead
    )
    text = hovered(
        page, page.locator("#plot-pareto .scatterlayer .trace:has(.point)").first.locator(".point").first
    )
    assert "A: 2 NICs per GPU" in page.inner_text("#plot-pareto")
    assert "2 NICs per GPU" in text and f"{results['chosen']['time_s'] * 1e3:.6g}" in text


CONTROLS = "button:enabled, summary, select, input, [tabindex='0']"


@pytest.mark.parametrize("name", ["sweep", "queue", "diagnose"])
def test_tab_reaches_every_control_and_the_page_zooms_and_prints(opened, name):
    page, _, troubles = opened(name)
    count = page.evaluate(
        """(controls) => {
            const all = [...document.querySelectorAll(controls)];
            window.unvisited = new Set(all.filter((part) => part.checkVisibility()));
            addEventListener("focusin", ({ target }) => unvisited.delete(target));
            return unvisited.size;
        }""",
        CONTROLS,
    )
    for _ in range(count + page.locator(".scroll:visible").count()):
        page.keyboard.press("Tab")
    assert count > 10 and page.evaluate("[...unvisited].map((part) => part.outerHTML)") == []

    panel = page.locator(".panel").first
    whole = shown_range(panel)
    panel.get_by_label("Zoom in").click()  # The last Tab may have left the page, in Firefox.
    page.set_viewport_size({"width": 700, "height": 900})
    low, high = shown_range(panel)
    assert high - low == pytest.approx((whole[1] - whole[0]) / 2)

    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details:not([open], .data)").count() == 0 and troubles == []
    if page.context.browser.browser_type.name == "chromium":
        assert page.pdf().startswith(b"%PDF")


def test_on_a_phone_no_numbers_on_an_axis_touch(opened):
    page, _, _ = opened("queue", width=400)
    gaps = """[...document.querySelectorAll('.xaxislayer-above')].flatMap((axis) => {
        const boxes = [...axis.querySelectorAll('text')].map((text) => text.getBoundingClientRect());
        boxes.sort((a, b) => a.left - b.left);
        return boxes.slice(1).map((box, before) => box.left - boxes[before].right);
    })"""
    assert min(page.evaluate(gaps)) > 4


def shown_range(panel):
    return panel.locator(".chart").evaluate("(chart) => chart.layout.xaxis.range")


def test_a_diagnosis_has_a_matrix_of_hosts_and_opens_its_map_at_the_suspect(opened):
    page, results, _ = opened("diagnose")
    assert results["suspects"][0]["parts"][0].startswith("n0")
    assert page.locator(".heatmaplayer image").count() and page.locator("#map .damaged").count()


def test_tables_sort_by_value_whatever_the_unit(opened):
    page, _, _ = opened("sweep")
    page.locator("summary", has_text="All tables").press("Enter")
    table = page.locator("details:not(.data) table").first
    for key in ("Enter", " "):
        table.locator("th button", has_text="size").press(key)
    cells = table.locator("td:first-child").all_inner_texts()
    assert cells == ["1 GiB", "256 MiB", "64 MiB", "16 MiB", "4 MiB", "1 MiB"]

    times = ["2 y", "1.262 d", "13.71 h", "51.37 min", "59 s", "3 ms"]
    table.locator("td:first-child").evaluate_all(
        "(cells, times) => cells.forEach((cell, number) => (cell.textContent = times[number]))", times
    )
    table.locator("th button", has_text="size").press("Enter")
    assert table.locator("td:first-child").all_inner_texts() == times[::-1]


def test_stacked_panels_line_up_and_zoom_together_by_key_and_by_mouse(opened):
    page, results, troubles = opened("timed")
    steps, links = page.locator("#plot-timeline .panel").all()
    upper, lower = (panel.locator(".nsewdrag").bounding_box() for panel in (steps, links))
    assert (upper["x"], upper["width"]) == pytest.approx((lower["x"], lower["width"]), abs=1)

    end_ms = results["jobs"][0]["end_s"] * 1e3
    steps.get_by_label("Zoom in").press("Enter")
    assert shown_range(links) == pytest.approx([end_ms / 4, 3 * end_ms / 4])
    steps.get_by_text("Reset").click()
    steps.scroll_into_view_if_needed()
    box = steps.locator(".nsewdrag").bounding_box()
    middle = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + 0.99 * box["width"], middle)  # The very end of the last step answers too.
    assert (
        format_time(results["jobs"][0]["steps"][1]["time_s"])
        in page.wait_for_selector(".hovertext").text_content()
    )
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, middle, steps=3)
    page.mouse.up()
    page.wait_for_function(
        "() => document.querySelectorAll('#plot-timeline .chart')[1].layout.xaxis.range[0] > 0"
    )
    assert shown_range(links) == pytest.approx([end_ms / 2, 0.99 * end_ms], rel=0.01)
    assert troubles == []


def on_the_map(page):
    return page.locator("#map nav button").all_inner_texts(), page.locator("#map .damaged").all_inner_texts()


def test_the_map_opens_at_a_failed_link_goes_up_on_back_and_stays_in_view(opened):
    page, _, _ = opened("sweep", width=400)
    assert on_the_map(page) == (["the cluster", "racks", "rack1", "gpu2"], ["nic1\ndead\nto plane1/leaf0"])
    assert page.locator("#map .tile").first.inner_text().startswith("nic1")
    page.evaluate("history.back()")
    page.locator("#map .damaged", has_text="gpu2").click()
    assert -1 < page.locator("#map nav").bounding_box()["y"] < 450
    page.locator("#map select").select_option(index=1)
    assert page.locator("#map select").input_value().startswith("twin") and len(on_the_map(page)[0]) == 4


def test_the_map_marks_the_fault_in_time_and_only_the_dead_part(opened):
    page, _, troubles = opened("timed")
    assert on_the_map(page) == (["the cluster", "hall 1", "rack3"], ["switch7\ndead"])
    page.locator("#map input").fill("0")
    assert page.locator("#map .damaged").count() == 0
    assert set(page.locator("#map .tile b").all_inner_texts()) == {"0%"}  # It computes at first.
    page.locator("#map .faults").get_by_text("rack3/switch7 is dead from 7 ms on").click()
    assert on_the_map(page)[1] == ["switch7\ndead"]

    page.locator("#map .faults").get_by_text("rack0/gpu1/nic2").press("Enter")
    page.locator("#map .damaged", has_text="nic2").wait_for()
    assert on_the_map(page)[0] == ["the cluster", "hall 0", "rack0", "gpu1"]
    page.evaluate("history.back()")
    page.locator("#map .damaged", has_text="gpu1").wait_for()
    assert troubles == []
