"""Pictures and video through real clients."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from PIL import Image, ImageDraw
from seeing import Oracle, as_file, as_uri, as_video, mock_site, noise
from serving import KEY, serve, wait_for

import radixlm as sgl

IMAGE = noise(0, 60, 34)
PROMPT = "<|im_start|>user\n<image>What?|<|im_end|>\n<|im_start|>assistant\n"
QUESTION = {"type": "text", "text": "What?"}
SHORT = {"model": "default", "temperature": 0, "max_tokens": 8}
RELEASE = threading.Event()


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("model"), "llava_next_video", adds_bos=True)


@pytest.fixture(scope="module")
def site():
    with mock_site({"/a.png": as_file(IMAGE), "/slow": lambda _: RELEASE.wait(120)}) as site:
        yield site


@pytest.fixture(scope="module")
def server(oracle, site):
    flags = "--allowed-private-media-hosts", site.host, "--media-timeout", 120
    with serve(oracle.folder, "--device", "cpu", "--max-total-tokens", 2048, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def expected(oracle):
    inputs = oracle.process(PROMPT, [IMAGE])
    text = oracle.tokenizer.decode(oracle.generate(inputs, 8)[0], skip_special_tokens=True)
    return text, inputs["input_ids"].shape[1]


def chat(server, url, question=QUESTION, kind="image_url", settings=SHORT, **options):
    content = [{"type": kind, kind: {"url": url, **options}}, question]
    return server.openai.chat.completions.create(messages=[{"role": "user", "content": content}], **settings)


def test_text_may_spell_a_placeholder_beside_a_picture(server, oracle):
    reply = chat(server, as_uri(IMAGE), {"type": "text", "text": "<image>?"})
    inputs = oracle.process(PROMPT.replace("What?", "<\u200bimage>?"), [IMAGE])
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]


def test_truncation_moves_a_picture_but_does_not_cut_it(server, expected):
    text, count = expected
    ids = server.http.post("/tokenize", json={"prompt": PROMPT}).json()["tokens"]
    body = {"input_ids": [70] * 9 + ids, "image_data": as_uri(IMAGE)}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 8}
    assert server.generate(**body, truncate_prompt_tokens=count)["text"] == text
    refused = server.http.post("/generate", json=body | {"truncate_prompt_tokens": count - 12})
    assert refused.status_code == 400 and "may cut only text" in refused.text


def test_every_protocol_gives_transformers_answer(server, site, expected):
    text, count = expected
    for url in as_uri(IMAGE), f"{site.url}/a.png":
        reply = chat(server, url)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == expected
    assert reply.usage.prompt_tokens_details.cached_tokens == count - 1

    bare = base64.b64encode(as_file(IMAGE)).decode()
    assert (
        server.generate(text=PROMPT, image_data=bare, sampling_params={"temperature": 0, "max_new_tokens": 8})["text"]
        == text
    )

    content = [{"type": "input_image", "image_url": as_uri(IMAGE)}, {"type": "input_text", "text": "What?"}]
    short = {"model": "default", "temperature": 0, "max_output_tokens": 8}
    response = server.openai.responses.create(input=[{"role": "user", "content": content}], **short)
    assert response.output_text == text
    follow_up = server.openai.responses.create(input="Why?", previous_response_id=response.id, **short)
    assert follow_up.usage.input_tokens_details.cached_tokens >= count

    for source in {"type": "base64", "media_type": "image/png", "data": bare}, {"type": "url", "url": url}:
        messages = [{"role": "user", "content": [{"type": "image", "source": source}, QUESTION]}]
        reply = server.anthropic.messages.create(
            messages=messages, model="default", max_tokens=8, extra_body={"temperature": 0}
        )
        assert reply.content[0].text == text
    assert server.anthropic.messages.count_tokens(model="default", messages=messages).input_tokens == count


def test_text_reaches_a_template_that_takes_only_parts(server, oracle):
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": [QUESTION, QUESTION]}]
    tokens = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert oracle.tokenizer.decode(tokens[1:]).startswith(
        "<|im_start|>system\nHi|<|im_end|>\n<|im_start|>user\nWhat?|What?|<"
    )


def test_a_tool_may_return_a_picture(server):
    image = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(as_file(IMAGE)).decode()}}

    def count(*blocks):
        asking = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": blocks}]}
        return server.anthropic.messages.count_tokens(model="default", messages=[asking, result]).input_tokens

    assert count(QUESTION, image) > count(QUESTION) + 32


def test_low_detail_is_one_tile(server, oracle):
    assert chat(server, as_uri(IMAGE), detail="low").usage.prompt_tokens == len(oracle.tokenizer.encode(PROMPT)) + 16


def test_the_language_shows_pictures_and_video(server, expected, tmp_path):
    pytest.importorskip("av")
    (tmp_path / "clip.mov").write_bytes(clip := as_video([noise(seed, 20, 20) for seed in range(6)], 2))

    @sgl.function
    def describe(s, shown):
        s += sgl.user(shown + "What?")
        s += sgl.assistant(sgl.gen("answer", max_tokens=8, temperature=0))

    backend = sgl.RuntimeEndpoint(server.url, api_key=KEY)
    assert describe.run(sgl.image(IMAGE), backend=backend)["answer"] == expected[0]
    counts = [
        describe.run(sgl.video(str(tmp_path / "clip.mov"), count), backend=backend).get_meta_info("answer")[
            "prompt_tokens"
        ]
        for count in (2, 5)
    ]
    assert counts[1] - counts[0] == 3 * 4
    counts = [
        chat(server, as_uri(clip), kind="video_url", **options).usage.prompt_tokens
        for options in ({"num_frames": 2}, {})
    ]
    assert counts[1] - counts[0] == 14 * 4


def test_what_the_operator_has_not_allowed_is_refused(server, tmp_path):
    IMAGE.save(path := tmp_path / "a.png")
    with mock_site({"/a.png": as_file(IMAGE)}) as other:
        for url, problem in (
            (str(path), "local files"),
            (f"{other.url}/a.png", "not public"),
            (as_uri(b"x"), "not a JPEG"),
        ):
            with pytest.raises(openai.BadRequestError, match=f"messages: .*{problem}"):
                chat(server, url)
        assert not other.seen


def test_slow_downloads_keep_no_text_waiting(server, site):
    with ThreadPoolExecutor(6) as threads:
        stuck = [threads.submit(chat, server, f"{site.url}/slow") for _ in range(6)]
        wait_for(lambda: site.seen.count("/slow") == 6)
        assert server.generate(text="Hi", sampling_params={"max_new_tokens": 1})["output_ids"]
        RELEASE.set()
        assert all(isinstance(future.exception(), openai.BadRequestError) for future in stuck)


def test_the_model_says_that_it_sees(server):
    assert server.http.get("/model_info").json()["has_image_understanding"]


def draw(shape, color):
    image = Image.new("RGB", (256, 256), "white")
    getattr(ImageDraw.Draw(image), shape)((48, 48, 208, 208), fill=color)
    return image


@pytest.mark.slow
def test_smolvlm_answers_as_in_transformers():
    from transformers import AutoModelForImageTextToText, AutoProcessor

    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", {"type": "text", "text": "What colour is the shape?"}
    images = {"red": draw("ellipse", "red"), "blue": draw("rectangle", "blue")}
    with serve(name, "--device", "cpu", "--max-total-tokens", 1024) as server:
        replies = [chat(server, as_uri(image), question, detail="low") for image in images.values()]

    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    text = processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, question]}], add_generation_prompt=True
    )
    for (color, image), reply in zip(images.items(), replies, strict=True):
        inputs = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
        assert reply.choices[0].message.content == processor.decode(tokens, skip_special_tokens=True)
        assert color in reply.choices[0].message.content.lower()
