"""Speech to text: the model against transformers, the decoding policy over scripted windows, the files, the routes."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import pytest
import torch
from hearing import IDS, RATE, SENTENCE, ZERO, expect_tokens, make_whisper, record, tones
from transformers import WhisperTimeStampLogitsProcessor

from radixlm import Engine, RequestError, StartupError
from radixlm.engine.frontend import transcription
from radixlm.engine.frontend.transcription import TranscriptionOptions, advance, decode_audio
from radixlm.sampling.timestamps import restrict
from radixlm.server.app import create_app
from radixlm.types import Finish, Logprob, Output, TranscriptRules

EOS, A, B = IDS["endoftext"], 64, 65
CLIPS = [tones(seed, 1.5 + seed) for seed in range(3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("whisper")


@pytest.fixture(scope="module")
def oracle(folder):
    return make_whisper(folder)


@pytest.fixture(scope="module")
def engine(folder, oracle):
    with Engine(model_path=folder, dtype="float32", chunked_prefill_size=3, max_total_tokens=256) as engine:
        yield engine


@pytest.fixture
def greedy(monkeypatch):
    """A random model is never sure enough of its words to keep them."""
    monkeypatch.setattr(transcription, "MIN_MEAN_LOGPROB", -math.inf)
    monkeypatch.setattr(transcription, "MAX_COMPRESSION_RATIO", math.inf)


@pytest.mark.parametrize("timestamps", [False, True])
def test_windows_in_one_batch_get_the_tokens_of_transformers(engine, oracle, greedy, timestamps):
    prompt_ids = torch.tensor([IDS["startofprev"], 220, A, B])
    cases = [({}, {}), ({"language": "de", "task": "translate"},) * 2, ({"prompt": "ab"}, {"prompt_ids": prompt_ids})]
    frontend = engine._frontend

    def first_window(clip, fields):
        steps = frontend.prepare_transcription(TranscriptionOptions(**fields), timestamps).steps(clip.tobytes())
        output = None
        while not (output and output.token_ids):
            ((_, output),) = engine._run(group := advance(steps, output))
        return [*group.requests[0].prompt, *output.token_ids]

    with ThreadPoolExecutor() as threads:
        found = list(threads.map(first_window, CLIPS, [ours for ours, _ in cases]))
    for clip, tokens, (_, theirs) in zip(CLIPS, found, cases, strict=True):
        assert tokens == expect_tokens(oracle, clip, return_timestamps=timestamps, **{"task": "transcribe"} | theirs)
    assert len({tuple(tokens[-8:]) for tokens in found}) == 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_trained_model_hears_a_sentence_in_16_bits(dtype):
    with Engine(model_path="openai/whisper-base", dtype=dtype, max_total_tokens=4096) as engine:
        assert "a single man in possession of a good fortune" in engine.transcribe(SENTENCE)["text"]


def test_the_rules_for_timestamps_are_those_of_transformers(oracle):
    torch.manual_seed(0)
    rules, theirs = TranscriptRules((), EOS, ZERO, 50), WhisperTimeStampLogitsProcessor(oracle.generation_config, 2)
    tokens, slots = torch.full((40, 12), ZERO + 199, dtype=torch.int32), torch.arange(40)
    tables = SimpleNamespace(tokens=tokens, num_prompt_tokens=torch.full((40,), 2))
    for length in range(2, 12):
        logits = 4 * torch.randn(40, oracle.config.vocab_size)
        expected = theirs(tokens[:, :length], logits)
        restrict(logits, slots, torch.full((40,), length), rules, tables, -math.inf)
        assert torch.equal(logits, expected)
        tokens[:, length] = logits.argmax(dim=1)


def play(engine, seconds, *windows, **fields):
    """The model gives each window these tokens, logprob and probability of silence. Also returns what it was asked."""
    work = engine._frontend.prepare_transcription(TranscriptionOptions(language="en", **fields), True)
    steps, output, windows, asked = work.steps(tones(0, seconds).tobytes()), None, list(windows), []
    while group := advance(steps, output):
        (request,) = group.requests
        if request.stopping.max_new_tokens:
            tokens, logprob, silence = windows.pop(0)
            asked.append((len(request.media[0].media.data) / 2 / RATE, request.sampling.temperature))
        scores = [Logprob.of(0, logprob, [], [math.log(silence)])] * (len(tokens) + 1)
        output = Output("", [*tokens, EOS], "", logprobs=scores, prompt_logprobs=scores, finish=Finish("stop"))
    assert not windows
    return [(each.start, each.end, each.text) for each in work.segments], asked


def at(seconds):
    return ZERO + round(seconds * 50)


def test_the_next_window_begins_where_the_last_whole_segment_ended(engine):
    segments, asked = play(
        engine,
        12,
        ([at(0), A, at(1), at(1.5), B, at(3), at(3), A], -0.1, 0.1),  # its last segment is cut off
        ([at(0), A, B, at(2)], -0.1, 0.1),  # silence follows, so the whole window is done
        ([at(0), A, at(0.2), at(0.2), B], -0.1, 0.1),  # too little to go back for
        ([at(0), B, at(3)], -0.1, 0.1),  # a time past the end
    )
    assert segments == [(0, 1, "a"), (1.5, 3, "b"), (3, 5, "ab"), (7, 7.2, "a"), (7.2, 11, "b"), (11, 12, "b")]
    assert asked == [(4, 0), (4, 0), (4, 0), (1, 0)]


def test_a_loop_or_a_guess_is_decoded_again_and_silence_is_dropped(engine):
    loop, fine = ([at(0), *[A] * 60, at(4)], -0.1, 0.1), ([at(0), B, at(4)], -0.5, 0.9)
    guesses = [
        ([at(0), A, B, at(4)] if score == -2 else [at(0), A, at(4)], score, 0.1) for score in (-4, -2, -3, -5, -6)
    ]
    segments, asked = play(engine, 12, loop, fine, ([at(0), A, at(4)], -2, 0.9), loop, *guesses)
    assert segments == [(0, 4, "b"), (8, 12, "ab")]
    assert [temperature for _, temperature in asked] == [0, 0.2, 0, 0, 0.2, 0.4, 0.6, 0.8, 1]
    assert play(engine, 4, loop, temperature=0.3)[1] == [(4, 0.3)]
    assert engine.transcribe(record(np.zeros(9 * RATE, "<i2")))["text"] == ""


@pytest.mark.parametrize(
    ("container", "codec", "settings"),
    [
        ("ipod", "aac", {"rate": 44100, "layout": "stereo"}),  # a voice memo
        ("ogg", "libopus", {"rate": 48000}),  # a voice message
        ("webm", "libopus", {"rate": 48000}),  # a browser's recorder
        ("ipod", "alac", {}),
        ("caf", "pcm_s16le", {}),
        ("mp3", "libmp3lame", {"rate": 22050}),
        ("adts", "aac", {}),
        ("3gp", "aac", {}),
        ("flac", "flac", {"layout": "stereo"}),
        ("wav", "pcm_mulaw", {"rate": 8000}),
        ("wav", "pcm_f32le", {"rate": 96000}),
    ],
)
def test_a_file_gives_the_sound_that_was_recorded(container, codec, settings):
    samples = np.frombuffer(decode_audio(record(CLIPS[0], container, codec, **settings)), "<i2")
    assert 0 <= len(samples) - len(CLIPS[0]) + 16 < RATE / 5  # codecs add a little silence
    spectra = [np.abs(np.fft.rfft(each, 2 * RATE)) for each in (samples, CLIPS[0])]
    assert np.corrcoef(spectra)[0, 1] > 0.98


def test_amr_is_decoded():
    """FFmpeg has no encoder for it, so these are 50 frames of 20 ms that hold only zeros."""
    assert len(decode_audio(b"#!AMR\n" + (b"\x3c" + bytes(31)) * 50)) == 2 * RATE


@pytest.mark.slow
def test_joined_and_cut_off_files_give_what_they_hold():
    first, second = (record(CLIPS[0], "mp3", "libmp3lame", rate) for rate in (22050, 44100))
    assert len(decode_audio(first + second)) / 2 / RATE == pytest.approx(3, abs=0.3)
    assert decode_audio(record(CLIPS[0])[:-2000]) == CLIPS[0][:-1000].tobytes()
    for data, problem in (b"", "damaged"), (b"#EXTM3U\nfile.mp3\n", "damaged"), (record(CLIPS[0])[:78], "empty"):
        with pytest.raises(RequestError, match=problem):
            decode_audio(data)


def call(engine, test):
    app = create_app(engine.server_args)
    app.state.models.only.attach(engine._frontend)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    client = openai.AsyncOpenAI(base_url="http://localhost/v1", api_key="x", http_client=http, max_retries=0)
    asyncio.run(test(client, http))


@pytest.mark.slow
def test_openais_client_gets_each_format(engine, greedy):
    file = record(tones(5, 9))
    expected = engine.transcribe(file)
    first, ask = expected["segments"][0], {"model": "whisper-1", "file": ("memo", file)}
    assert expected["segments"][-1]["seek"] > 0

    async def test(client, http):
        create = client.audio.transcriptions.create
        verbose = await create(**ask, response_format="verbose_json", timestamp_granularities=["segment"])
        assert (verbose.language, verbose.duration, verbose.usage.seconds) == (expected["language"], 9, 9)
        assert [(s.start, s.end, s.tokens) for s in verbose.segments] == [
            (s["start"], s["end"], s["tokens"]) for s in expected["segments"]
        ]
        *deltas, done = [event async for event in await create(**ask, stream=True)]
        texts = {verbose.text, (await create(**ask)).text, done.text, "".join(each.delta for each in deltas)}
        assert texts == {expected["text"]} and len(deltas) > 1
        assert await create(**ask, response_format="text") == expected["text"] + "\n"
        times = f"00:00:{first['start']:06.3f} --> 00:00:{first['end']:06.3f}\n"
        assert (await create(**ask, response_format="vtt")).startswith(f"WEBVTT\n\n{times}")
        cues = (await create(**ask, response_format="srt")).split("\n\n")
        assert cues[0].startswith(f"1\n{times.replace('.', ',')}") and len(cues) == len(verbose.segments) + 1
        translated = await client.audio.translations.create(**ask)
        assert translated.text == engine.transcribe(file, task="translate")["text"] != expected["text"]

    call(engine, test)


def test_what_cannot_be_honoured_is_refused_by_name(engine):
    faults = {"language": "Klingon", "timestamp_granularities[]": "word", "response_format": "diarized_json"}
    faults |= {"top_p": "0.5", "temperature": "warm", "hotwords": "Bern", "prompt": "<|de|>", "lora_path": "a"}
    harmless = {
        "language": "de-CH",
        "prompt": "",
        "stream": "false",
        "vad_filter": "False",
        "chunking_strategy": "auto",
    }

    async def test(client, http):
        async def post(data, content):
            return await http.post("/v1/audio/transcriptions", data=data, files={"file": ("a", content)})

        for name, value in faults.items():
            reply = await post({name: value}, record(CLIPS[0]))
            assert (reply.status_code, reply.json()["param"]) == (400, name.removesuffix("[]"))
        assert (await post({}, b"Hello")).json()["param"] == "file"
        assert (await post(harmless | {"temperature": "1"}, record(CLIPS[0]))).status_code == 200
        assert "multipart" in (await http.post("/v1/audio/transcriptions", json={})).json()["message"]
        for path in "/generate", "/v1/embeddings":
            assert "/v1/audio/" in (await http.post(path, json={"text": "Hi", "input": "Hi"})).json()["message"]

    call(engine, test)


def test_a_speech_model_gives_no_embeddings(folder, oracle):
    with pytest.raises(StartupError, match="--is-embedding"):
        Engine(model_path=folder, is_embedding=True)
