"""What happens around the tower: its cache, waiting for it, and what is refused."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from msgspec.structs import replace
from PIL import Image
from seeing import Oracle, as_file, as_uri, as_video, noise
from serving import wait_for
from tiny import CHATML, make_checkpoint

import radixlm as sgl
from radixlm.cancellation import Budget, CancelScope
from radixlm.errors import EngineError, RequestError, StartupError
from radixlm.media import images, video
from radixlm.server import http_flow
from radixlm.server.app import create_app
from radixlm.server.batches import runner
from radixlm.server.batches.lines import BatchLine

GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
TEXT = "<|vision_start|><|image_pad|><|vision_end|>What?"
SIZES = {"device": "cpu", "max_total_tokens": 1024, "max_running_requests": 8}
LIMITS = {"image": 3, "video": 1, "audio": 1}


class Watched:
    """An engine whose tower counts its work, and encodes only while the gate is open."""

    def __init__(self, engine):
        self.engine, self.cache = engine, engine._frontend._transport._core.pending._encoder_cache
        self.gate, self.calls, self.fault = threading.Event(), [], None
        tower = self.cache._encoder.tower
        prepare, encode = tower.prepare, tower.encode

        def watched_encode(prepared):
            self.calls.append("encode")
            assert self.gate.wait(120)
            return 1 / 0 if self.fault else encode(prepared)

        tower.prepare, tower.encode = lambda media: self.calls.append("prepare") or prepare(media), watched_encode

    def ask(self, image, text=TEXT, params=GREEDY, **fields):
        return self.engine.generate(text, params, image_data=image, **fields)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("model"), "qwen2_vl")


@pytest.fixture(scope="module")
def running(oracle, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(CHATML)
    options = {"limit_mm_data_per_request": LIMITS, "chat_template": str(template), **SIZES}
    with sgl.Engine(model_path=oracle.folder, **options) as engine:
        yield Watched(engine)


@pytest.fixture
def watched(running):
    running.gate.set()
    running.calls.clear()
    limit = running.cache._encoder.cache_bytes
    yield running
    running.gate.set()
    running.cache._encoder.cache_bytes, running.fault = limit, None
    assert running.engine.flush_cache().success
    assert running.cache._num_bytes == 0
    assert not (running.cache._entries or running.cache._held or running.cache._results)


def test_a_picture_is_processed_once(watched, oracle):
    image = noise(0, 40, 30)
    first = watched.ask(image, [TEXT, TEXT + "?"], GREEDY | {"n": 2})
    second = watched.ask(image, TEXT + " And why?")
    assert watched.calls == ["prepare", "encode"]
    assert second["meta_info"]["cached_tokens"] == first[0]["meta_info"]["prompt_tokens"]

    watched.engine.flush_cache()  # the caller's side still knows the picture, and the loop's does not
    assert watched.ask(image)["output_ids"] == oracle.generate(oracle.process(TEXT, [image]), 4)[0]


def test_another_picture_shares_nothing(watched):
    pixels = noise(1, 24, 48)
    for image in pixels, pixels.point(lambda value: value ^ 1), pixels.transpose(2):
        assert watched.ask(image)["meta_info"]["cached_tokens"] <= 1


def test_streams_go_on_while_a_picture_is_encoded(watched):
    watched.gate.clear()
    with ThreadPoolExecutor(3) as threads:
        kept = threads.submit(watched.ask, noise(2, 30, 30))
        wait_for(lambda: "encode" in watched.calls)
        dropped, queued = (threads.submit(watched.ask, noise(n, 30, 30), rid=rid) for n, rid in ((2, "b"), (3, "c")))
        wait_for(lambda: len(watched.cache._results) == 3)
        assert len(watched.ask(None, "Only text")["output_ids"]) == 4
        for rid, future in ("b", dropped), ("c", queued):
            watched.engine.abort_request(rid)
            assert future.result()["meta_info"]["finish_reason"]["type"] == "abort"
        watched.engine.get_server_info()  # the loop has finished its turn when it answers
        assert not kept.done()
        watched.gate.set()
        assert len(kept.result()["output_ids"]) == 4
    watched.ask(noise(20, 30, 30))  # pictures are encoded in order
    assert watched.calls.count("encode") == 2  # and not the one that nobody was left to want


def test_requests_take_turns_in_a_small_cache(watched, oracle):
    images, cache = [noise(seed, 32, 32) for seed in range(10, 16)], watched.cache
    cache._encoder.cache_bytes = 2 * cache._encoder.tower.count_kept_bytes(16)
    results = watched.ask(images, [TEXT] * 6)
    assert len(cache._entries) == len(cache._inputs.encoded) == 2
    assert [r["output_ids"] for r in results] == [oracle.generate(oracle.process(TEXT, [i]), 4)[0] for i in images]
    with pytest.raises(RequestError, match="--media-cache-mb"):
        watched.ask(images[:3], TEXT * 3)


def test_a_failed_encode_ends_only_its_request(watched):
    watched.fault = True
    with pytest.raises(EngineError, match="could not be processed"):
        watched.ask(noise(4, 30, 30))
    watched.fault = None
    assert watched.ask(noise(4, 30, 30))["output_ids"]


def test_pictures_go_with_grammars_and_prompt_logprobs(watched, oracle):
    image = noise(5, 30, 30)
    params = {"temperature": 0, "json_schema": json.dumps({"type": "boolean"})}
    result = watched.ask(image, params=params, return_logprob=True, logprob_start_len=0)
    assert result["text"] in ("true", "false")
    inputs = oracle.process(TEXT, [image])
    ids = inputs["input_ids"][0]
    expected = oracle.model(**inputs).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    scores = result["meta_info"]["input_token_logprobs"][1:]
    assert [entry[1] for entry in scores] == ids[1:].tolist()
    assert [entry[0] for entry in scores] == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (3, 200)])
def test_tiny_pictures_work(watched, size):
    assert watched.ask(noise(6, *size))["output_ids"]


def test_video_is_sampled_as_asked(watched):
    pytest.importorskip("av")
    uri = as_uri(as_video([noise(seed, 16, 16) for seed in range(12)], 4), "video/mp4;num_frames=2")
    result = watched.engine.generate("<|video_pad|>", GREEDY, video_data=[uri])
    assert result["meta_info"]["prompt_tokens"] == 12 * 12  # one step, scaled up to the least size


def test_no_picture_waits_for_videos_to_decode(watched, monkeypatch):
    release, clip = threading.Event(), video.VideoClip([noise(0, 8, 8)] * 2, [0, 1], 2)
    monkeypatch.setattr(video, "decode", lambda *_: release.wait(120) and clip)
    with ThreadPoolExecutor(2) as threads:
        stuck = threads.submit(watched.ask, None, ["<|video_pad|>"] * 4, video_data=[b"a", b"b", b"c", b"d"])
        try:
            wait_for(lambda: watched.calls.count("prepare") >= 2)
            assert threads.submit(watched.ask, noise(8, 30, 30)).result(60)["output_ids"]
        finally:
            release.set()
        assert len(stuck.result()) == 4


def test_large_pictures_are_decoded_one_at_a_time_and_only_for_callers_who_stay(watched, monkeypatch):
    """Three callers wait for a large picture each, and a fourth shares the last. Only the first and the fourth stay."""

    def decode_slowly(data):
        if data in files:
            decoded.append(files.index(data))
            assert release.wait(120)
        return decode(PICTURE if data in files else data)

    files = [as_file(Image.new("1", (4100, 4100 + index))) for index in range(3)]
    release, decoded, decode, scope = threading.Event(), [], images.decode, CancelScope()
    waiting = watched.engine._frontend.input_processor.prompts._media._num_waiting
    monkeypatch.setattr(images, "decode", decode_slowly)
    with ThreadPoolExecutor(4) as threads:
        try:
            first = threads.submit(watched.ask, files[0])
            wait_for(lambda: decoded)
            leaving = [threads.submit(scope.run, watched.ask, file) for file in files[1:]]
            sharing = threads.submit(watched.ask, files[2])
            wait_for(lambda: waiting.total() == 4)
            assert watched.ask(noise(21, 30, 30))["output_ids"] and decoded == [0]
            scope.close()
            assert all("aborted" in str(future.exception()) for future in leaving)
            watched.engine.get_server_info()  # the loop has heard of it when it answers
        finally:
            release.set()
        assert first.result()["output_ids"] and sharing.result()["output_ids"]
    assert decoded == [0, 2] and not waiting
    assert watched.ask(files[1])["output_ids"]


def test_a_picture_that_is_decoded_again_for_the_tower_still_waits_its_turn(watched, monkeypatch):
    watched.ask(image := noise(22, 30, 30))
    watched.engine.flush_cache()
    names, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda data: names.append(threading.current_thread().name) or decode(data))
    watched.ask(image)
    assert [name.partition("_")[0] for name in names] == ["radixlm-image"]


def test_the_tower_stops_at_its_next_layer_once_nobody_waits(watched):
    release, layers = threading.Event(), []
    hooks = [
        layer.register_forward_hook(lambda *_, index=index: layers.append(index) or (release.wait(120) and None))
        for index, layer in enumerate(watched.cache._encoder.tower.module.visual.blocks)
    ]
    with ThreadPoolExecutor(1) as threads:
        try:
            left = threads.submit(watched.ask, noise(23, 30, 30), rid="left")
            wait_for(lambda: layers)
            watched.engine.abort_request("left")
            assert left.result()["meta_info"]["finish_reason"]["type"] == "abort"
            watched.engine.get_server_info()
        finally:
            release.set()
    assert watched.ask(noise(23, 30, 30))["output_ids"]
    assert layers == [0, 0, 1]
    for hook in hooks:
        hook.remove()


def test_a_line_of_a_batch_waits_for_room_for_its_files(watched, monkeypatch):
    monkeypatch.setattr(http_flow, "_file_budget", allowance := Budget(len(PICTURE), "files"))
    monkeypatch.setattr(runner, "RETRY_SECONDS", 0)
    other, take, attempts = CancelScope(allowance), allowance.take, []
    other.hold(1)

    def take_and_then_make_room(num_bytes):
        attempts.append(num_bytes)
        with closing(other):
            take(num_bytes)

    monkeypatch.setattr(allowance, "take", take_and_then_make_room)
    parts = [{"type": "image_url", "image_url": {"url": as_uri(PICTURE)}}, {"type": "text", "text": "What?"}]
    line = BatchLine(1, "a", json.dumps({"messages": [{"role": "user", "content": parts}], "max_tokens": 1}).encode())
    result = asyncio.run(runner.answer_line(watched.engine._frontend, "/v1/chat/completions", line))
    assert (result.failed, len(attempts)) == (False, 2)


def test_the_files_of_all_requests_share_a_limit_until_each_ends(watched, monkeypatch):
    monkeypatch.setattr(http_flow, "_file_budget", Budget(len(PICTURE) * 3 // 2, "files"))
    app = create_app(watched.engine.server_args)
    app.state.models.only.frontend = frontend = watched.engine._frontend
    parts = [{"type": "input_image", "image_url": as_uri(PICTURE)}, {"type": "input_text", "text": "What?"}]
    shown = [{"role": "user", "content": parts}]

    async def run(http):
        async def post(**fields):  # in a task of its own, as under a server
            body = {"text": TEXT, "image_data": as_uri(PICTURE), "sampling_params": GREEDY, **fields}
            return (await asyncio.create_task(http.post("/generate", json=body))).status_code

        assert [await post(), await post(text="No placeholder"), await post()] == [200, 400, 200]
        frontend.client.pause("in_place")
        try:
            body = {"input": shown, "max_output_tokens": 1, "background": True}
            held = (await asyncio.create_task(http.post("/v1/responses", json=body))).json()
            assert held.get("status") == "queued", held
            assert await asyncio.wait_for(post(), 60) == 503
            await http.post(f"/v1/responses/{held['id']}/cancel")
        finally:
            frontend.client.resume()
        assert await post() == 200

    asyncio.run(run(httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")))


@pytest.mark.parametrize(
    ("family", "option", "refused"),
    [
        ("qwen2_vl", "do_resize", [(30, 21), (96, 96)]),
        ("gemma3", "do_resize", [(30, 21), (32, 32)]),
        ("llava", "do_center_crop", [(30, 21)]),
    ],
)
def test_a_processor_that_does_not_fit_pictures_refuses_those_that_do_not_fit(tmp_path, family, option, refused):
    oracle = Oracle(tmp_path, family)
    with sgl.Engine(model_path=oracle.folder, mm_process_config={"image": {option: False}}, **SIZES) as engine:
        for size in refused:
            with pytest.raises(RequestError, match=r"image_data: .*send (one|a picture)"):
                engine.generate(oracle.case.image, GREEDY, image_data=noise(0, *size))
        assert engine.generate(oracle.case.image, GREEDY, image_data=noise(0, 16, 16))["output_ids"]


PICTURE = as_file(noise(7, 30, 30))
FRAMES = "video:" + as_uri(PICTURE).partition(",")[2]


def test_preprocessing_stops_once_a_prompts_files_pass_the_context(watched, monkeypatch):
    prompts = watched.engine._frontend.input_processor.prompts
    monkeypatch.setattr(prompts, "_ready", replace(prompts._ready, max_length=2))
    with pytest.raises(RequestError, match="its files alone take"):
        watched.ask([noise(100 + seed, 30, 30) for seed in range(64)], [TEXT] * 64)
    assert watched.calls.count("prepare") < 64


def test_a_refused_file_costs_the_others_no_processing(watched):
    with pytest.raises(RequestError, match="not a JPEG"):
        watched.ask([noise(9, 30, 30), b"<html>"], TEXT * 2)
    assert not watched.calls


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"image": PICTURE[:200]}, "damaged"),
        ({"image": b"<html>"}, "not a JPEG"),
        ({"image": [PICTURE] * 4, "text": TEXT * 4}, "may have 3 images"),
        ({"image": [FRAMES] * 2, "text": TEXT * 2}, "may have 1 videos"),
        ({"image": None, "video_data": {"url": PICTURE, "num_frames": 65}}, "at most 64"),
        ({"image": [PICTURE] * 2}, "has 1 for 2"),
        ({"image": PICTURE, "text": "No placeholder"}, "has 0 for 1"),
        ({"image": PICTURE, "text": TEXT + "<|video_pad|>"}, "has 1 for 0"),
        ({"image": [PICTURE] * 3, "text": [TEXT] * 2}, "each of 2 prompts"),
        ({"image": PICTURE, "text": "x" * 1010 + TEXT}, "context_length_exceeded"),
        ({"image": PICTURE, "text": None, "input_ids": [[], 1]}, "input_ids"),
        ({"image": PICTURE, "session_params": {"id": "a"}}, "only text"),
    ],
)
def test_refusals(watched, fields, problem):
    with pytest.raises(RequestError, match=problem):
        watched.ask(**fields)
    assert "encode" not in watched.calls


def test_a_text_model_takes_no_picture(tmp_path):
    with sgl.Engine(model_path=make_checkpoint(tmp_path), **SIZES) as engine:
        with pytest.raises(RequestError, match="takes no images"):
            engine.generate("<image>", image_data=PICTURE)
        for nothing in [], [None], False:
            assert engine.generate("Hi", GREEDY, image_data=nothing)["output_ids"]


@pytest.mark.parametrize("options", [{"image": {"tiles": 1}}, {"audio": {}}, {"video": {"fps": 0}}])
def test_unknown_options_stop_the_start(oracle, options):
    with pytest.raises(StartupError, match="--mm-process-config"):
        sgl.Engine(model_path=oracle.folder, mm_process_config=options, **SIZES)
