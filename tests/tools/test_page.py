"""The live page in Chromium."""

import json
import os
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright
from seeing import as_file, noise
from serving import KEY, serve, wait_for
from thinking import make_thinker

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>é</b>'
SCHEMA = {"type": "object", "properties": {"a": {"const": MARKUP}, "b": {"type": "boolean"}}, "required": ["a", "b"]}


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def blank(browser):
    with browser.new_page() as page:
        page.errors, page.requests = [], []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("console", lambda message: "Content Security" in message.text and page.errors.append(message.text))
        page.on("request", lambda request: page.requests.append(request))
        yield page
        assert page.errors == []


@pytest.fixture
def page(blank, served):
    blank.goto(served.url)
    return blank


@pytest.fixture
def chat(page):
    unlock(page)
    page.click("#show-settings")
    page.fill("#max-tokens", "3")
    return page


def unlock(page):
    page.fill("#key", KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#unlock")).to_be_hidden()


def ask(page, text):
    page.fill("#message", text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def last_post(page):
    return [request for request in page.requests if request.method == "POST"][-1]


def list_roles(page):
    return [message["role"] for message in last_post(page).post_data_json["messages"]]


def paste_picture(page):
    page.locator("#message").evaluate(
        """(box, bytes) => {
            const clipboardData = new DataTransfer();
            clipboardData.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
            box.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
        }""",
        list(as_file(noise(0, 40, 30))),
    )


def test_the_page(page, served):
    # Nothing shows without the key.
    expect(page.locator("#state")).to_have_text("Locked")
    expect(page.locator("#message")).to_be_disabled()
    served.http.post("/flush_cache")
    for key, shown in ("wrong", "That key is wrong."), (KEY, "Org/Tiny"):
        assert "Org/Tiny" not in page.content()
        page.fill("#key", key)
        page.keyboard.press("Enter")
        expect(page.get_by_text(shown).first).to_be_visible()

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
        ask(page, MARKUP)
        expect(page.locator("#error")).to_contain_text(message)
        expect(page.locator("#message")).to_have_value(MARKUP)

    # A schema makes the model write markup, which stays text. Each token has its alternatives.
    page.fill("#schema", json.dumps(SCHEMA | {"additionalProperties": False}))
    page.fill("#temperature", "0")
    page.check("#probabilities")
    page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": as_file(noise(0, 40, 30))})
    expect(page.locator("#attached img")).to_be_visible()
    reply = ask(page, MARKUP)
    expect(reply.locator("small")).to_contain_text("tokens")
    whole = served.http.post("/v1/chat/completions", json=last_post(page).post_data_json | {"stream": False}).json()[
        "choices"
    ][0]
    assert [part["type"] for part in last_post(page).post_data_json["messages"][0]["content"]] == ["image_url", "text"]
    assert "".join(reply.locator(".token").all_text_contents()) == whole["message"]["content"]
    assert json.loads(whole["message"]["content"])["a"] == MARKUP
    assert (page.locator("#log img").count(), page.locator("#log b").count()) == (1, 0)
    reply.locator(".token").first.hover()
    expect(page.locator("#alternatives .chosen")).to_have_text(re.compile(r"\{\d+\.\d%"))

    # The next turn carries the last. Stopping it frees the server, and gives the turn back.
    page.fill("#schema", "")
    served.http.post("/pause_generation")
    try:
        ask(page, "Go on")
        expect(page.locator("#throughput small")).to_have_text("0 running, 1 waiting")
        assert list_roles(page) == ["user", "assistant", "user"]
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#message")).to_have_value("Go on")
        expect(page.locator("#throughput small")).to_have_text("0 running, 0 waiting")
    finally:
        served.http.post("/continue_generation")
    page.click("#clear")
    expect(page.locator("#welcome")).to_be_visible()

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


@pytest.mark.parametrize("size", [(375, 553), (320, 568), (568, 320), (1100, 360)], ids=str)
def test_every_control_can_be_reached_on_a_small_screen(chat, size):
    chat.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    is_on_top = """(control) => {
        control.scrollIntoView({block: "center"});
        const {x, y, width, height} = control.getBoundingClientRect();
        return document.elementFromPoint(x + width / 2, y + height / 2) === control;
    }"""
    controls = chat.locator("#ask :is(button, input, textarea):visible").all()
    assert len(controls) == 10 and all(control.evaluate(is_on_top) for control in controls)
    assert chat.evaluate("document.documentElement.scrollWidth") <= size[0]


def test_the_keyboard_shows_alternatives_and_its_focus(chat):
    chat.check("#probabilities")
    chat.fill("#schema", json.dumps({"const": "a"}))
    chat.fill("#max-tokens", "9")
    expect(ask(chat, "Hi").locator("small")).to_contain_text("tokens")
    chat.focus("#system")
    for key, chosen in ("Shift+Tab", '"'), ("ArrowRight", "a"):
        chat.keyboard.press(key)
        expect(chat.locator("#alternatives .chosen span").first).to_have_text(chosen)
    chat.keyboard.press("Escape")
    expect(chat.locator("#alternatives")).to_be_hidden()
    chat.focus("#clear")
    chat.keyboard.press("Tab")
    style = chat.evaluate("() => { const s = getComputedStyle(send); return [s.outlineColor, s.backgroundColor] }")
    assert chat.locator("#send:focus-visible").count() and style[0] != style[1]


def test_a_double_click_sends_a_large_number_as_typed_and_a_reload_keeps_it(chat, served):
    chat.fill("#schema", '{"const": "a", "default": 9007199254740993}')
    chat.fill("#max-tokens", "30")
    chat.fill("#message", "Hi")
    served.http.post("/pause_generation")
    chat.dblclick("#send")
    served.http.post("/continue_generation")
    expect(chat.locator(".assistant small")).to_contain_text("tokens")
    assert "9007199254740993" in last_post(chat).post_data
    shown = chat.locator(".turn").all_text_contents()
    chat.reload()
    expect(chat.locator(".turn")).to_have_text(shown)
    expect(ask(chat, "Again").locator("small")).to_contain_text("token")
    assert list_roles(chat) == ["user", "assistant", "user"]


def test_several_models_and_a_server_that_freezes_and_dies(blank, seer, tiny_llama, tmp_path):
    page, thinker = blank, make_thinker(tmp_path / "thinker")
    tiers = {"hicache-storage-backend": "file", "hicache-storage-dir": str(tmp_path / "kv")}
    models = {"seer": str(seer), "thinker": {"model": str(thinker), **tiers}}
    models["embedder"] = {"model": str(tiny_llama), "is-embedding": True}
    (tmp_path / "models.yaml").write_text(json.dumps({"models": models, "max-total-tokens": 32768}))
    with serve(None, "--config", tmp_path / "models.yaml", has_children=False, wait=False) as server:
        wait_for(lambda: "ready to roll" in server.log())
        page.goto(server.url)
        unlock(page)
        expect(page.locator("#state")).to_have_text("Not loaded")
        page.select_option("#models", "embedder")
        expect(page.locator("#welcome")).to_contain_text("no chat")
        page.select_option("#models", "seer")
        page.click("#show-settings")
        page.fill("#schema", json.dumps({"const": "a"}))
        paste_picture(page)
        expect(page.locator("#attached img")).to_be_visible()
        expect(ask(page, "What is it?").locator(".content")).to_have_text('"a"')
        expect(page.locator("#send")).to_have_text("Send")

        # A text model goes on without the picture. It only reasons, and that exchange is not sent again.
        page.select_option("#models", "thinker")
        expect(page).to_have_title("thinker · radixlm")
        page.fill("#schema", "")
        page.fill("#temperature", "0")
        page.fill("#max-tokens", "3")
        expect(ask(page, "Think. " * 60).locator("small")).to_contain_text("no answer")
        expect(page.locator(".reasoning").last).not_to_be_empty()
        expect(page.locator("#unseen")).to_be_visible()
        for tier in "host", "disk":
            expect(page.locator(f"#{tier} small")).to_have_text(re.compile(r"[\d.,]*[1-9][\d,]* of"))
        paste_picture(page)
        expect(page.locator("#error")).to_contain_text("takes no pictures")
        assert not page.locator("#attached img").count()

        # An error from losing the server goes when it is back.
        page.context.set_offline(True)
        ask(page, "Hi")
        expect(page.locator("#error")).to_contain_text("cannot be reached")
        expect(page.locator("#state")).to_have_text("Unreachable")
        page.context.set_offline(False)
        expect(page.locator("#error")).to_be_empty()

        page.fill("#max-tokens", "30000")
        page.fill("#schema", json.dumps({"type": "string", "minLength": 20000}))
        reply = ask(page, "Go on")
        expect(reply.locator(".reasoning")).not_to_be_empty()
        assert list_roles(page) == ["user", "assistant", "user"]
        server.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#state")).to_have_text("Not responding")
        server.process.kill()
        expect(reply.locator("small")).to_contain_text("Cut off: The connection to the server was lost")
