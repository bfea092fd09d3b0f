"""`radixlm batch`: resuming, and the files that it refuses."""

import fcntl
import os
import shutil
from pathlib import Path

import pytest
from standins import jsonl, read_jsonl

from radixlm import Engine
from radixlm.tools import batch

SMALL = "--device cpu --max-total-tokens 256"
REQUESTS = [{"custom_id": f"é{n}", "body": {"prompt": f"Hi {n}", "max_tokens": 4, "temperature": 0}} for n in range(5)]


def test_a_batch_resumes_where_it_stopped(radixlm, refusal, tiny_llama, monkeypatch):
    line, output = f"batch {tiny_llama} {SMALL} -i in.jsonl -o out.jsonl", Path("out.jsonl")
    too_long = {"custom_id": "long", "body": {"prompt": "a" * 300}}
    Path("in.jsonl").write_text(jsonl([*REQUESTS, too_long]))
    assert "in.jsonl, line 6: prompt" in refusal(line)
    first = read_jsonl(output)
    assert [result["response"]["status_code"] for result in first] == [200] * 5 + [400]

    # As a kill would leave it: out of order, and with half a line. The input is saved again, as Windows would.
    lines = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(lines[3] + lines[5] + lines[0] + lines[1][:50])
    Path("in.jsonl").write_text(jsonl(REQUESTS).replace("\n", "\r\n\r\n"), encoding="utf-16")
    assert "3 answered, 2 done before, 0 failed" in radixlm(line)
    results = read_jsonl(output)
    assert [result in first for result in results] == [True, False, False, True, False]
    with Engine(model_path=tiny_llama, device="cpu", max_total_tokens=256) as engine:
        expected = engine.generate([own["body"]["prompt"] for own in REQUESTS], {"max_new_tokens": 4, "temperature": 0})
    texts = [(result["custom_id"], result["response"]["body"]["choices"][0]["text"]) for result in results]
    assert texts == [(own["custom_id"], reply["text"]) for own, reply in zip(REQUESTS, expected, strict=True)]

    monkeypatch.delattr(batch, "_start")  # nothing below needs the model
    kept = output.read_bytes()
    assert "0 answered, 5 done before" in radixlm(line)
    assert "is not a result of this input" in refusal(line.replace(str(tiny_llama), "./another"))
    Path("in.jsonl").write_text(jsonl(REQUESTS).replace("Hi 2", "Bye"))
    assert "out.jsonl, line 3, is not a result" in refusal(line)
    assert "is not a result" in refusal(f"{line} -o in.jsonl")
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in refusal(line)
    assert output.read_bytes() == kept


def test_a_batch_keeps_no_answer_of_other_weights_templates_or_flags(radixlm, refusal, tiny_llama, monkeypatch):
    folder, template = shutil.copytree(tiny_llama, Path("model")), Path("template.jinja")
    template.write_text("{{ messages[0].content }}")
    Path("in.jsonl").write_text(jsonl(REQUESTS[:1]))
    line = f"batch model {SMALL} --chat-template {template} -i in.jsonl -o model/out.json"
    assert "1 answered" in radixlm(line)
    monkeypatch.delattr(batch, "_start")

    for path in template, *(folder / name for name in ("model.safetensors", "config.json", "tokenizer.json")):
        content, times = path.read_bytes(), path.stat()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert "is not a result" in refusal(line), path
        path.write_bytes(content)
    for flag in "--chat-template chatml", "--dtype bfloat16", "--kv-cache-dtype fp8_e4m3", "--context-length 50":
        assert "is not a result" in refusal(f"{line} {flag}"), flag

    (folder / "README.md").write_text("Notes")
    assert "1 done before" in radixlm(f"{line} --tp-size 2 --mem-fraction-static 0.5 --disable-radix-cache")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (jsonl(REQUESTS[:1]).encode() + b"\n{", "line 3: expected a JSON object"),
        (jsonl(REQUESTS).encode("cp1252"), "line 1: expected a JSON object in UTF-8"),
        (jsonl(REQUESTS[:1] * 2).encode(), "line 2: custom_id: line 1 has the same one"),
        (b"\n", "the file is empty"),
    ],
    ids=range(4),
)
def test_a_batch_that_cannot_be_read_loads_no_model(refusal, content, message):
    Path("in.jsonl").write_bytes(content)
    assert message in refusal("batch ./none -i in.jsonl -o out.jsonl")
    assert not Path("out.jsonl").exists()
