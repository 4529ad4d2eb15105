"""The report page: its figures against the library's own calls, and the page in Chromium."""

import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch

import spherical_steering as ss
from tests.reference import flat
from tests.tiny import TOKENIZER, padded, planted, searched, write_pairs

HOSTILE = "<img src=x>$\\b$</p>"
EXAMPLES = [replace(each, prompt=HOSTILE + each.prompt) for each in planted(22, seed=1)]
CHROMIUM = shutil.which("chromium")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@cache
def portrait():
    model, steering = searched()
    return ss.portray(model, TOKENIZER, EXAMPLES, steering)


def test_the_sweep_and_the_shading_are_what_scoring_and_a_trace_give():
    model, steering = searched()
    sections = {each.title: each for each in portrait().sections}
    points = {
        each.label: each for each in sections["Gain against damage"].chart.series["the steering"]
    }
    plain, half = (flat(ss.score(model, TOKENIZER, EXAMPLES, steering, s)) for s in (0, 0.5))
    won = [sum(a > b for a, b in zip(s[::2], s[1::2], strict=True)) / 22 for s in (plain, half)]
    assert points["0.5"].y == pytest.approx(100 * (won[1] - won[0]))
    assert 0 < points["0.5"].x < points["1"].x
    sample = sections["What it writes"].samples[0]
    inputs, (texts, angles) = padded([sample.prompt]), zip(*sample.pieces, strict=True)
    with ss.steer(model, steering, trace=True) as trace:
        output = model.generate(**inputs, max_new_tokens=len(texts), do_sample=False)
    assert TOKENIZER.decode(output[0, -len(texts) :]) == "".join(texts)
    expected = torch.stack(list(trace.angle.values())).sum(0)[0, -len(texts) :].rad2deg()
    assert list(angles) == pytest.approx(expected.tolist(), abs=0.05)
    assert "Layer" in trace._repr_html_()


def test_a_report_displays_in_a_notebook_with_its_text_escaped():
    shown = portrait().report._repr_html_()
    assert shown.startswith("<iframe sandbox")
    assert "&amp;lt;img src=x" in shown


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
def test_the_page_opens_offline_fits_a_phone_and_keeps_text_as_text(tmp_path):
    from playwright.sync_api import sync_playwright

    ss.save_page(portrait(), tmp_path / "page.html")
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser,
    ):
        page, requests = browser.new_page(offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        assert page.locator("section h2").first.text_content() == portrait().report.verdict
        assert page.locator("article p").first.text_content().startswith(HOSTILE)
        assert (
            page.evaluate("[...document.images].map(each => each.naturalWidth > 0)") == [True] * 4
        )
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_the_commands_write_pages(steer, tmp_path):
    searched()[1].save("s.safetensors")
    write_pairs(tmp_path / "few.csv", planted(4, seed=2))
    code, out, _ = steer("report s.safetensors few.csv -o page.html --model model")
    assert (code, "Verdict: unproven" in out) == (3, True)
    assert "What the gate sees" in (tmp_path / "page.html").read_text()
    assert steer("report s.safetensors few.csv -o few.csv --model model")[0] == 2
    assert steer("compare model few.csv --method caa --page both.html")[0] == 0
    assert {path.name for path in (tmp_path / "both_files").iterdir()} == {
        "methods.pdf",
        "methods.png",
        "results.json",
    }
