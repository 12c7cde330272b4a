"""The HTML report, in a real browser."""

import base64
import os
import shutil
import zlib

import pytest
from playwright.sync_api import expect, sync_playwright

from support.hostile import HOSTILE
from support.slow_kernels import HALF, build, rows


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. The test fails if the page asks for anything, opens a dialog or has an error."""
    page, events = browser.new_page(offline=True), []

    def show(report):
        report.save(path := tmp_path / "r.html")
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(error))
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert events == []


@pytest.fixture(scope="module")
def profiled():
    return build(rows, HALF, HALF, 4096, 4093, 1, 4096)


def test_the_chart_is_to_scale_and_hostile_names_stay_text(hostile, show):
    page = show(hostile)
    assert page.locator("script, img, link").count() == 0
    assert page.locator("body").text_content().count(HOSTILE) >= 12
    widths = page.locator(".before[style], .after[style]").evaluate_all("all => all.map(bar => bar.style.width)")
    spills = [n for k in hostile.kernels if k.default_spill_bytes for n in (k.default_spill_bytes, k.spill_bytes)]
    assert sorted(float(width[:-1]) for width in widths) == pytest.approx(
        sorted(85 * n / max(spills) for n in spills), abs=0.01
    )


def test_source_and_machine_code_lead_to_each_other(profiled, show):
    page, profile = show(profiled), profiled.kernels[0].profile
    expect(page.locator(".code div")).to_have_count(profile.counts["instructions"])
    expect(page.locator("#findings li")).to_contain_text(["narrow_access"])

    page.locator(".source tr", has_text="# row load").click()
    (line,) = (line for line in profile.lines if "# row load" in line.source)
    expect(page.locator(".code .selected")).to_have_count(line.counts["instructions"])
    expect(page.locator(".code .selected", has_text="load.ugm.d16u32")).to_have_count(line.counts["load"])

    page.locator(".code div", has_text="store.ugm").last.click()
    expect(page.locator(".source .selected")).to_contain_text("tl.store(")

    bars = page.locator(".heat").evaluate_all("all => all.map(bar => bar.getBoundingClientRect().width)")
    counts = [line.counts.get("instructions", 0) for line in profile.lines]
    assert [bar / max(bars) for bar in bars] == pytest.approx([count / max(counts) for count in counts], abs=0.02)


def test_hostile_source_and_machine_code_stay_text(profiled, show):
    (kernel,) = profiled.kernels
    places = dict.fromkeys(("location", "caller"), HOSTILE)
    changes = {
        "lines": tuple(line.model_copy(update={"source": HOSTILE, **places}) for line in kernel.profile.lines),
        "findings": (kernel.profile.findings[0].model_copy(update={"message": HOSTILE, "kind": HOSTILE, **places}),),
        "ops": (HOSTILE,),
        "listing": base64.b64encode(zlib.compress(f"0\t0\t\t{HOSTILE}".encode())).decode(),
    }
    kernel = kernel.model_copy(update={"profile": kernel.profile.model_copy(update=changes)})
    page = show(profiled.model_copy(update={"kernels": (kernel,)}))
    assert HOSTILE in page.locator(".code div").text_content()
    assert page.locator(".source").text_content().count(HOSTILE) >= len(changes["lines"])
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)


def test_of_many_kernels_only_those_that_are_opened_are_laid_out(profiled, show):
    kernels = tuple(profiled.kernels[0].model_copy(update={"name": f"rows_{n}"}) for n in range(1000))
    page = show(profiled.model_copy(update={"kernels": kernels}))
    expect(page.locator(".panes")).to_have_count(3)
    page.locator("a[href='#kernel-1000']").last.click()
    expect(page.locator("#kernel-1000 .code div")).to_have_count(kernels[0].profile.counts["instructions"])
    expect(page.locator(".panes")).to_have_count(4)


def test_a_spill_below_zero_is_not_charted(profiled, show):
    kernel = profiled.kernels[0].model_copy(update={"spill_bytes": 0, "default_spill_bytes": -1})
    assert show(profiled.model_copy(update={"kernels": (kernel,)})).locator("#chart").count() == 0
