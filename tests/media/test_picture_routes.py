"""What holds for pictures on every route that takes them. Every URL names a mock that the test starts."""

import struct
import threading
import zlib

import pytest
from PIL import Image
from routes import COMPLETIONS, COUNTERS, ENGINE, ROUTES, Client, Refused
from seeing import Oracle, as_file, as_uri, mock_site, noise
from serving import serve, wait_for

from radixlm import Engine
from radixlm.engine.frontend.media_inputs import NUM_THREADS

SEEING = [route for route in ROUTES if route.path != COMPLETIONS and route.mode != "session"]
REMOTE = [route for route in SEEING if route.path != ENGINE]
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
PROMPT = "<|im_start|>user\n<image>What?|<|im_end|>\n<|im_start|>assistant\n"
PNG = as_file(noise(0, 8, 8))
HEADER = b"IHDR" + struct.pack(">II", 12000, 12000) + PNG[24:29]
BOMB = PNG[:12] + HEADER + struct.pack(">I", zlib.crc32(HEADER)) + PNG[33:]

pytestmark = pytest.mark.slow


def showing(*urls):
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*pictures, {"type": "text", "text": "What?"}]}]


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("model"), "llava_next", adds_bos=True)


@pytest.fixture(scope="module")
def forbidden():
    with mock_site({"/a.png": PNG}) as site:
        yield site


@pytest.fixture(scope="module")
def site(forbidden):
    def stall(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        handler.rfile.read()  # until the other end hangs up
        site.hang_ups.release()

    with mock_site(
        {"/a.png": PNG, "/away": f"{forbidden.url}/a.png", **{f"/stall{i}": stall for i in range(9)}}
    ) as site:
        site.hang_ups = threading.Semaphore(0)
        yield site


@pytest.fixture(scope="module")
def running(oracle, site):
    def render(messages):
        urls = [part["image_url"]["url"] for part in messages[0]["content"][:-1]]
        return {"text": PROMPT.replace("<image>", "<image>" * len(urls)), "image_data": urls}

    flags = "--allowed-private-media-hosts", site.host, "--media-timeout", 600
    with (
        serve(oracle.folder, "--device", "cpu", "--max-total-tokens", 2048, *flags) as server,
        Engine(model_path=oracle.folder, device="cpu", max_total_tokens=2048, media_timeout=600) as engine,
    ):
        yield Client(server, engine, render)


@pytest.fixture
def client(running, site):
    yield running
    for route in SEEING[0], REMOTE[0]:
        assert running.ask(route, showing(f"{site.url}/a.png"), GREEDY).num_new_tokens == 8
    running.wait_until_idle()


def test_another_picture_or_shape_gets_its_own_answer(client, oracle):
    first = noise(1, 16, 32)
    expected = []
    for image in first, noise(2, 16, 32), Image.frombytes("RGB", (32, 16), first.tobytes()):
        inputs = oracle.process(PROMPT, [image])
        text = oracle.tokenizer.decode(oracle.generate(inputs, 8)[0], skip_special_tokens=True)
        expected.append(text)
        for route in SEEING:
            answer = client.ask(route, showing(as_uri(image)), GREEDY)
            assert (answer.text, answer.num_prompt_tokens) == (text, inputs["input_ids"].shape[1]), route
        ask = {"model": "m", "options": GREEDY}
        chat = client.server.ollama.chat(
            messages=[{"role": "user", "content": "What?", "images": [as_file(image)]}], **ask
        )
        assert chat.message.content == text
        assert client.server.ollama.generate(prompt="What?", images=[as_file(image)], **ask).response == text
    assert len(set(expected)) == 3


@pytest.fixture
def refusals(tmp_path, site, forbidden):
    """What nobody may send, and what only `Engine` may."""
    (path := tmp_path / "a.png").write_bytes(PNG)
    yield (
        {as_uri(BOMB): "million pixels", as_uri(b"<html>"): "not a JPEG", as_uri(PNG[:60]): "damaged"},
        {str(path): "local files", path.as_uri(): "local files"}
        | dict.fromkeys((f"{forbidden.url}/a.png", f"{site.url}/away"), "not public"),
    )
    assert not forbidden.seen


@pytest.mark.parametrize("route", SEEING, ids=str)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_or_forbidden_file_is_refused(client, route, refusals):
    for url, problem in (refusals[0] | (refusals[1] if route in REMOTE else {})).items():
        with pytest.raises(Refused, match=f"^400 .*{problem}"):
            client.ask(route, showing(url), GREEDY)


@pytest.mark.parametrize("path", COUNTERS)
def test_counting_tokens_reads_files_by_the_same_rules(client, path, refusals):
    for url, problem in (refusals[0] | refusals[1]).items():
        with pytest.raises(Refused, match=f"^400 .*{problem}"):
            client.count_tokens(path, showing(url))


@pytest.mark.parametrize("route", [route for route in SEEING if route.mode != "background"], ids=str)
def test_a_caller_who_leaves_stops_its_downloads(client, site, route):
    site.seen.clear()
    with client.leave(route, showing(*(f"{site.url}/stall{i}" for i in range(9))), GREEDY):
        wait_for(lambda: len(site.seen) == NUM_THREADS)
    assert all(site.hang_ups.acquire(timeout=60) for _ in range(NUM_THREADS))
    client.ask(route, showing(as_uri(PNG)), GREEDY)
    assert len(site.seen) == NUM_THREADS
