"""The playground of a real `steer serve`, in Chromium."""

import sys

from playwright.sync_api import expect, sync_playwright

import spherical_steering as ss
from tests.reports.test_page import CHROMIUM, QUIET
from tests.serving.running import launched
from tests.tiny import TOKENIZER, searched

HOSTILE = "<img src=x>"
expect.set_options(timeout=60_000)  # Other engines' tests share the cores.


def test_both_answers_stream_and_the_slider_steers(tmp_path):
    model, steering = searched()
    for part in (model, TOKENIZER):
        part.save_pretrained(tmp_path / "model")
    report = steering.report.model_copy(update={"reason": HOSTILE})
    ss.Steering(steering.operators, steering.origin, report).save(tmp_path / "vowels.safetensors")
    command = [sys.executable, "-m", "spherical_steering", "serve", tmp_path / "vowels.safetensors"]
    command += ["--model", tmp_path / "model", "--dtype", "float32", "--port", 0]
    texts = {
        prompt: ss.generate(model, TOKENIZER, [prompt] * 3, steering, [0, 1, 0.5], max_new_tokens=8)
        for prompt in (f"{n * 12345}:" for n in range(1, 20))
    }
    prompt, (plain, steered, half) = next(e for e in texts.items() if e[1][0] != e[1][1])
    with (
        launched(command, tmp_path / "log", STEER_API_KEY="secret") as (url, process),
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser,
    ):
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request))
        page.goto(url)
        page.fill("#key", "secret")
        page.fill("#prompt", prompt)
        expect(page.locator("#verdict")).to_have_text("works")
        expect(page.locator("#reason")).to_have_text(HOSTILE)
        page.fill("#tokens", "8")
        page.click("button")
        expect(page.locator("#plain")).to_have_text(plain)
        expect(page.locator("#steered")).to_have_text(steered)
        shades = "spans => spans.map(each => getComputedStyle(each).backgroundColor)"
        assert len(set(page.locator("#steered span").evaluate_all(shades))) > 1
        assert len(set(page.locator("#plain span").evaluate_all(shades))) == 1
        with page.expect_request(lambda sent: '"strength":0.5' in (sent.post_data or "")):
            page.fill("#strength", "0.5")
        expect(page.locator("#steered")).to_have_text(half)
        page.fill("#tokens", "999")
        page.click("button")
        expect(page.locator("#problem")).to_contain_text("together they can have 48")
        page.set_viewport_size({"width": 360, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert all(each.url.startswith((url, "data:")) for each in requests)
    assert process.returncode == 0
