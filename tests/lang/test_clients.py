"""Packages that are kept apart from ours: SGLang's own frontend, LiteLLM and Google's SDK.

`make test-slow` installs them in the folder `clients` of the virtual environment; RADIXLM_CLIENTS may name another.
Each test's function runs in a process that has that folder on its path.
"""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from scripted import event_stream, mock_server
from serving import KEY

CLIENTS = os.environ.get("RADIXLM_CLIENTS", str(Path(sys.prefix, "clients")))

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not Path(CLIENTS).is_dir(), reason="run `make test-slow`")]


def elsewhere(function, *args):
    script = f"import json\n{inspect.getsource(function)}\nprint(json.dumps({function.__name__}(*{args!r})))"
    path = os.pathsep.join(filter(None, [CLIENTS, os.environ.get("PYTHONPATH")]))
    # Without these, LiteLLM downloads tables.
    offline = {f"LITELLM_LOCAL_{name}": "True" for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS")}
    env = {**os.environ, **offline, "PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def tour(package, url, key):
    """The same programs, in either frontend."""
    sgl = __import__(package)
    # SGLang would not recognise the model. This template has the same turns, and its tokenizer adds a first token.
    sgl.set_default_backend(sgl.RuntimeEndpoint(url, api_key=key, chat_template_name="chatml"))

    @sgl.function
    def program(s, topic):
        s += sgl.system("You know a little of everything, and you answer each question briefly.")
        s += sgl.user("Tell me of " + topic)
        s += sgl.assistant(sgl.gen("free", max_tokens=12, stop_token_ids=[256]))
        with s.user():
            s += "How many? " + sgl.gen_int("count", max_tokens=3)
        s += sgl.assistant_begin() + "It is " + sgl.select("pick", ["red", "tan", "ink"])
        forks = s.fork(3)
        forks += lambda index: f"{index}:"
        forks += sgl.gen("word", regex="[a-z]{5}")
        forks.join()
        s += " ".join(s["word"]) + sgl.assistant_end()

    states = program.run_batch([{"topic": "tea"}, {"topic": "maps"}], temperature=0)
    streamed = "".join(program.run(topic="tea", temperature=0, stream=True).text_iter())
    assert streamed == states[0].text()
    return [
        {
            "text": state.text(),
            "messages": state.messages(),
            "variables": [state[name] for name in ("free", "count", "pick", "word")],
            "logprobs": [at[0] for row in state.get_meta_info("pick")["input_token_logprobs"] for at in row[-3:]],
        }
        for state in states
    ]


def test_sglangs_frontend_gets_the_same_results_from_our_server(server):
    theirs, ours = (elsewhere(tour, package, server.url, KEY) for package in ("sglang", "radixlm"))
    for one, other in zip(theirs, ours, strict=True):
        assert one.pop("logprobs") == pytest.approx(other.pop("logprobs"), abs=1e-4)
        assert one == other


def through_litellm(url, key):
    import radixlm as sgl

    @sgl.function
    def program(s):
        s += sgl.system("S") + sgl.user("Q") + sgl.assistant(sgl.gen("x", 12))

    lite = sgl.LiteLLM("openai/m", base_url=f"{url}/v1", api_key=key, default_headers={"X-Test": "1"})
    runs = [(sgl.RuntimeEndpoint(url, key), False), (lite, False), (lite, True)]
    states = [program.run(backend=backend, stream=stream, temperature=0) for backend, stream in runs]
    return [["".join(state.text_iter("x")), state.get_meta_info("x")["completion_tokens"]] for state in states]


def test_litellm_gives_what_the_endpoint_gives(server):
    expected, *others = elsewhere(through_litellm, server.url, KEY)
    assert others == [expected] * 2


def through_vertex(url):
    import os

    from google.oauth2.credentials import Credentials
    from PIL import Image

    import radixlm as sgl

    @sgl.function
    def program(s, question):
        s += sgl.system("S") + sgl.user(question + sgl.image(Image.new("L", (1, 1))))
        s += sgl.assistant(sgl.gen("x", 12, stop=".", top_k=2))

    os.environ |= {"GCP_PROJECT_ID": "mine", "GCP_LOCATION": "europe-west1"}
    safety = {"HARM_CATEGORY_HARASSMENT": "BLOCK_NONE"}
    backend = sgl.VertexAI("gemini", safety, credentials=Credentials("token"), http_options={"base_url": url})
    texts = ["".join(program.run("Q", backend=backend, stream=stream).text_iter("x")) for stream in (False, True)]
    return [*texts, str(program.run("unsafe", backend=backend).error())]


def test_vertex_ai():
    def candidate(*parts, **fields):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **fields}]}

    def respond(seen):
        if "unsafe" in str(seen.body):
            return {"candidates": [{"finishReason": "SAFETY"}]}
        first = {"text": "hm", "thought": True}, {"text": "a"}
        if "stream" in seen.path:
            return event_stream(candidate(*first), candidate({"text": "b"}, finishReason="STOP"))
        return candidate(*first, {"text": "b"}, finishReason="STOP")

    with mock_server(respond) as (url, requests):
        assert elsewhere(through_vertex, url) == ["ab", "ab", "Vertex AI stopped the reply: SAFETY"]
    path, headers, body = requests[0]
    assert path.endswith("/projects/mine/locations/europe-west1/publishers/google/models/gemini:generateContent")
    assert headers["Authorization"] == "Bearer token"
    assert body["generationConfig"] == {"maxOutputTokens": 12, "stopSequences": ["."], "topK": 2}
    assert body["systemInstruction"]["parts"] == [{"text": "S"}]
    assert body["safetySettings"] == [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "BLOCK_NONE"}]
    text, image = body["contents"][0]["parts"]
    assert text == {"text": "Q"} and "image/png" in image["inlineData"].values()
