"""The live page in Chromium."""

import json
import os
import re
import shutil

import pytest
from seeing import as_file, noise
from serving import KEY

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>é</b>'
SCHEMA = {"type": "object", "properties": {"a": {"const": MARKUP}, "b": {"type": "boolean"}}, "required": ["a", "b"]}


@pytest.fixture
def page(served):
    from playwright.sync_api import expect, sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path).new_page()
        page.errors, page.requests = [], []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("console", lambda message: "Content Security" in message.text and page.errors.append(message.text))
        page.on("request", lambda request: page.requests.append(request))
        page.goto(served.url)
        yield page


def test_the_page(page, served):
    from playwright.sync_api import expect

    def ask(text):
        page.fill("#message", text)
        page.keyboard.press("Enter")
        return page.locator(".assistant").last

    def last_body():
        return [request.post_data_json for request in page.requests if request.method == "POST"][-1]

    # Nothing shows without the key.
    expect(page.locator("#state")).to_have_text("Locked")
    expect(page.locator("#message")).to_be_disabled()
    served.http.post("/flush_cache")
    for key, shown in ("wrong", "That key is wrong."), (KEY, "Org/Tiny"):
        assert "Org/Tiny" not in page.content()
        page.fill("#key", key)
        page.keyboard.press("Enter")
        expect(page.get_by_text(shown)).to_be_visible()

    # Another caller's requests grow the tree and move the figures, and their text stays theirs.
    expect(page.locator("#tree")).to_have_text("Nothing is cached.")
    for ending in "one", "two":
        served.generate(text=f"A private matter, {ending}", sampling_params={"max_new_tokens": 3, "ignore_eos": True})
    expect(page.locator("#tree path")).to_have_count(5)
    for gauge in "latency", "hits", "throughput", "pool":
        expect(page.locator(f"#{gauge} b")).to_have_text(re.compile(r"\d"))
    assert "private" not in page.content()

    # A turn that cannot be sent comes back.
    page.click("#show-settings")
    for schema, message in ("{", "The schema is not JSON"), ('{"type": "nothing"}', "response_format"):
        page.fill("#schema", schema)
        ask(MARKUP)
        expect(page.locator("#error")).to_contain_text(message)
        expect(page.locator("#message")).to_have_value(MARKUP)

    # A schema makes the model write markup, which stays text. Each token has its alternatives.
    page.fill("#schema", json.dumps(SCHEMA | {"additionalProperties": False}))
    page.fill("#temperature", "0")
    page.check("#probabilities")
    page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": as_file(noise(0, 40, 30))})
    expect(page.locator("#attached img")).to_be_visible()
    reply = ask(MARKUP)
    expect(reply.locator("small")).to_contain_text("tokens")
    whole = served.http.post("/v1/chat/completions", json=last_body() | {"stream": False}).json()["choices"][0]
    assert [part["type"] for part in last_body()["messages"][0]["content"]] == ["image_url", "text"]
    assert "".join(reply.locator(".token").all_text_contents()) == whole["message"]["content"]
    assert json.loads(whole["message"]["content"])["a"] == MARKUP
    assert (page.locator("#log img").count(), page.locator("#log b").count()) == (1, 0)
    reply.locator(".token").first.hover()
    expect(page.locator("#alternatives .chosen")).to_have_text(re.compile(r"\{\d+\.\d%"))

    # The next turn carries the last. Stopping it frees the server.
    page.fill("#schema", "")
    served.http.post("/pause_generation")
    try:
        reply = ask("Go on")
        expect(page.locator("#throughput small")).to_have_text("0 running, 1 waiting")
        assert [message["role"] for message in last_body()["messages"]] == ["user", "assistant", "user"]
        page.get_by_role("button", name="Stop").click()
        expect(reply.locator("small")).to_have_text("Stopped")
        expect(page.locator("#throughput small")).to_have_text("0 running, 0 waiting")
    finally:
        served.http.post("/continue_generation")
    page.click("#clear")
    expect(page.locator("#welcome")).to_be_visible()

    assert page.errors == []
    assert all(request.url.startswith((served.url, "data:")) for request in page.requests)


def test_another_sites_page_is_refused(page, served):
    """To a browser, localhost is another site than 127.0.0.1."""
    page.goto(served.url.replace("127.0.0.1", "localhost") + "/page/none")  # an error reply has no content policy
    for method in "GET", "POST":
        with page.expect_response("**/flush_cache") as sent:
            page.evaluate(
                "([url, method]) => { fetch(url, {method, mode: 'no-cors'}) }", [f"{served.url}/flush_cache", method]
            )
        assert sent.value.status == 403
