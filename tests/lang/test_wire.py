"""What `RuntimeEndpoint` sends, and makes of a server's replies, against a mock."""

import base64
import io
from contextlib import contextmanager

import pytest
from PIL import ExifTags, Image
from scripted import event_stream, mock_server
from tiny import CHATML

import radixlm as sgl
from radixlm.lang.choices import ChoicesDecision, ChoicesSamplingMethod

pytestmark = pytest.mark.filterwarnings("ignore:a program stopped")

# Like SmolVLM's, it can show only a list of parts.
VISION = (
    "{% for m in messages %}{{ m.role }}:{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<' + p.type + '>' if p.type }}{% endfor %};{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def result(text="ok", **meta_info):
    return {"text": text, "meta_info": {"prompt_tokens": 5, "output_token_logprobs": [], **meta_info}}


@contextmanager
def connect(generate=lambda body: result(), template=CHATML, settings=None, **options):
    """Yields an endpoint, and a function that gives the bodies sent to /generate."""
    routes = {
        "/get_model_info": {"model_path": "mock"},
        "/get_server_info": settings or {},
        "/tokenizer_info": {"chat_template": template} if template else (404, {}),
        "/tokenize": {"tokens": [7]},
    }
    with mock_server(lambda seen: routes[seen.path] if seen.path in routes else generate(seen.body)) as (url, requests):
        yield sgl.RuntimeEndpoint(url, **options), lambda: [seen.body for seen in requests if seen.path == "/generate"]


def test_a_gen_sends_every_setting(run):
    with connect(chat_template_name="chatml") as (endpoint, sent):
        run("T" + sgl.gen_int("x", 4, stop="x", return_logprob=True), endpoint, top_k=3).sync()
    params = {
        "max_new_tokens": 4,
        "min_new_tokens": 0,
        "n": 1,
        "temperature": 1.0,
        "top_p": 1.0,
        "top_k": 3,
        "min_p": 0,
        "stop": ["x", " ", "\n", "<|im_end|>"],
        "stop_token_ids": [7],
        "ignore_eos": False,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "regex": r"[-+]?[0-9]+[ \n]*",
        "json_schema": None,
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
    }
    assert sent() == [{"text": "T", "sampling_params": params, "return_logprob": True}]


def test_a_server_that_shows_no_template_gets_the_default_one(run):
    with pytest.warns(UserWarning, match="chat_template_name"), connect(template=None) as (endpoint, _):
        assert run(sgl.user("Q"), endpoint).text() == "USER:Q\n"


def test_images_and_videos_travel_as_data_uris(run, tmp_path):
    picture, buffer = Image.new("RGB", (4, 4), "red"), io.BytesIO()
    picture.save(photo := tmp_path / "photo.png", "JPEG")
    picture.save(buffer, "PNG")
    (clip := tmp_path / "clip.webm").write_bytes(b"frames")
    shown = sgl.image(photo) + " or " + sgl.image(picture) + sgl.image(buffer.getvalue()) + sgl.video(str(clip), 8)
    scores = result(input_token_logprobs=[[None, 1, "a"], [-1, 2, "b"]])
    with connect(lambda body: [scores] * 2 if "return_logprob" in body else result(), VISION) as (endpoint, sent):
        state = run(sgl.user(shown + "?") + sgl.assistant(sgl.gen() + sgl.select("x", ["b", "c"])), endpoint)
        prompt = "user:<image> or <image><image><video>?;assistant:"
        assert state.text() == prompt + "okb;"
    jpeg, png = (base64.b64encode(data).decode() for data in (photo.read_bytes(), buffer.getvalue()))
    images = [f"data:image/jpeg;base64,{jpeg}", *[f"data:image/png;base64,{png}"] * 2]
    videos = ["data:video/webm;num_frames=8;base64,ZnJhbWVz"]
    found = [(body["text"], body["image_data"], body["video_data"]) for body in sent()]
    batch = [prompt + "okb", prompt + "okc"], [images] * 2, [videos] * 2
    assert found == [(prompt, images, videos), (prompt + "ok", images, videos), batch]
    text, first, *_ = state.messages()[0]["content"]
    assert (text, first) == ({"type": "text", "text": "or ?"}, {"type": "image_url", "image_url": {"url": images[0]}})


def test_a_pil_image_is_sent_upright(run):
    picture = Image.new("L", (2, 1))
    picture.getexif()[ExifTags.Base.Orientation] = 6
    with connect(template=VISION) as (endpoint, sent):
        run(sgl.image(picture) + sgl.gen(), endpoint).sync()
    assert Image.open(io.BytesIO(base64.b64decode(sent()[0]["image_data"][0].partition(",")[2]))).size == (1, 2)


def test_an_image_that_cannot_be_shown_stops_the_program(run, tmp_path):
    with connect() as (endpoint, sent):
        cases = {"no place for images": Image.new("L", (1, 1)), "not an image": b"text", "No such": tmp_path / "none"}
        for words, source in cases.items():
            assert words in str(run(sgl.user(sgl.image(source)) + sgl.assistant(sgl.gen()), endpoint).error())
    assert sent() == []


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((400, {"message": "too long"}), "too long"),
        (event_stream(result("a"), {"error": {"message": "a step failed"}}, "[DONE]"), "a step failed"),
        (event_stream(result("a")), "before its end"),
        (event_stream(result("a", finish_reason={"type": "abort", "message": "paused"}), "[DONE]"), "paused"),
    ],
)
def test_a_stream_that_is_cut_short_raises(run, reply, words):
    with connect(lambda body: reply) as (endpoint, _), pytest.raises((RuntimeError, ConnectionError), match=words):
        list(run(sgl.gen("x"), endpoint, stream=True).text_iter("x"))


def test_a_server_may_stream_deltas(run):
    events = event_stream(result("a", output_token_logprobs=[1]), result("b", output_token_logprobs=[2]), "[DONE]")
    with connect(lambda body: events, settings={"incremental_streaming_output": True}) as (endpoint, _):
        state = run(sgl.gen("x"), endpoint, stream=True)
        assert (state["x"], state.get_meta_info("x")["output_token_logprobs"]) == ("ab", [1, 2])


class Shortest(ChoicesSamplingMethod):
    def __call__(self, *, choices, input_token_logprobs, **others):
        return ChoicesDecision(min(zip(map(len, input_token_logprobs), choices, strict=True))[1], {})


@pytest.mark.parametrize(
    ("method", "decision", "key", "value"),
    [
        (sgl.token_length_normalized, "mean", "normalized_prompt_logprobs", [-1, -2, -3, -1]),
        (sgl.greedy_token_selection, "first", "greedy_logprob_matrix", [[-2, 0], [-1, -3], [-3, -3], [-2, 0]]),
        (sgl.unconditional_likelihood_normalized, "tie", "normalized_unconditional_prompt_logprobs", [0, -1, -3, 4]),
        (Shortest(), "merged", "none", None),
    ],
)
def test_the_choice_methods(run, method, decision, key, value):
    """The prompt's last token counts only where a choice has merged with it, and an exact 0 is a logprob."""
    null, space = [None, 0, "is"], [-9, 1, " "]
    rows = [[space, [-2, 2, "m"], [0.0, 3, "ean"]], [space, [-1, 4, "fi"], [-3, 5, "rst"]], [[-3, 6, " merged"]]]
    rows.append([space, [-2, 7, "t"], [0.0, 8, "ie"]])

    def generate(body):
        if "input_ids" in body:
            assert (body["input_ids"], body["logprob_start_len"]) == ([[2, 3], [4, 5], [6], [7, 8]], 0)
            alone = [[[None, ids[0]], *([-10 if i == 8 else -2, i] for i in ids[1:])] for ids in body["input_ids"]]
            return [result(input_token_logprobs=row) for row in alone]
        if isinstance(body["text"], list):
            assert body["logprob_start_len"] == 3
            return [result(input_token_logprobs=[null, *row]) for row in rows]
        return result()

    with connect(generate) as (endpoint, _):
        state = run("It is " + sgl.select("x", ["mean", "first", "merged", "tie"], choices_method=method), endpoint)
        assert (state["x"], state.get_meta_info("x").get(key)) == (decision, value)
