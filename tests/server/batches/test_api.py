import json

import httpx
import openai
import pytest
from serving import serve, wait_for

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
ENDLESS = {"prompt": "Hi", "max_tokens": 60_000, "ignore_eos": True}


def line(name, **body):
    return json.dumps({"custom_id": name, "body": {"prompt": name, **GREEDY, **body}})


def start(server, lines, endpoint="/v1/completions", **options):
    file = server.openai.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    return server.openai.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options)


def ended(server, batch):
    wait_for(lambda: server.openai.batches.retrieve(batch.id).status not in ("in_progress", "cancelling"))
    return server.openai.batches.retrieve(batch.id)


def num_completed(server, batch):
    return server.openai.batches.retrieve(batch.id).request_counts.completed


def rows(server, file_id):
    return [json.loads(row) for row in server.openai.files.content(file_id).content.splitlines()]


def test_files_are_kept_listed_and_deleted(server):
    files, contents = server.openai.files, [b"", b"\xff\r\n" * 500_000, b"last"]
    made = [files.create(file=("../é.jsonl", content), purpose="batch") for content in contents]
    assert [files.retrieve(file.id) for file in made] == made
    assert [(file.bytes, file.filename) for file in made] == [(len(content), "../é.jsonl") for content in contents]
    assert [files.content(file.id).content for file in made] == contents
    assert list(files.list(limit=2, purpose="batch"))[:3] == made[::-1]
    assert list(files.list(order="asc", after=made[0].id)) == made[1:]
    assert all(files.delete(file.id).deleted for file in files.list(limit=1))  # each cursor is a deleted file
    assert not files.list().data
    for call in files.retrieve, files.content, files.delete:
        with pytest.raises(openai.NotFoundError, match=made[0].id):
            call(made[0].id)


def test_a_batch_answers_as_its_route_would(server):
    bodies = [{"messages": [{"role": "user", "content": text}], **GREEDY} for text in ("One", "Two\u2028", "Three")]
    head = {"method": "POST", "url": "/v1/chat/completions"}
    lines = [
        json.dumps({"custom_id": str(i), **head, "body": body}, ensure_ascii=False) for i, body in enumerate(bodies)
    ]
    batch = ended(server, start(server, lines, head["url"], metadata={"run": "7"}))
    assert (batch.status, batch.error_file_id, batch.metadata) == ("completed", None, {"run": "7"})
    assert batch.request_counts.to_dict() == {"total": 3, "completed": 3, "failed": 0}
    assert openai.types.Batch.model_validate(batch.to_dict()) == next(iter(server.openai.batches.list(limit=1)))
    for i, (row, body) in enumerate(zip(rows(server, batch.output_file_id), bodies, strict=True)):
        assert (row["custom_id"], row["response"]["status_code"], row["error"]) == (str(i), 200, None)
        assert row["response"]["body"]["choices"] == server.http.post(head["url"], json=body).json()["choices"]
    with pytest.raises(openai.BadRequestError, match="already completed"):
        server.openai.batches.cancel(batch.id)


def test_a_bad_line_fails_alone(server):
    bad = [
        ("{not json", None, "line"),
        ('{"body": {}}', None, "custom_id"),
        (line("first"), "first", "custom_id"),
        (line("hot", temperature=-1), "hot", "temperature"),
        (line("regex", regex="("), "regex", "regex"),
        (line("stream", stream=True), "stream", "stream"),
        (line("peer", bootstrap_host="localhost", bootstrap_room=1), "peer", "bootstrap_host"),
        ('{"custom_id": "url", "url": "/v1/embeddings", "body": {}}', "url", "url"),
        ('{"custom_id": "get", "method": "GET", "body": {}}', "get", "method"),
    ]
    batch = ended(server, start(server, [line("first"), "", *(text for text, *_ in bad), line("last", max_tokens=2.0)]))
    assert batch.request_counts.to_dict() == {"total": 11, "completed": 2, "failed": 9}
    assert [row["custom_id"] for row in rows(server, batch.output_file_id)] == ["first", "last"]
    assert [
        (row["error"]["line"], row["custom_id"], row["error"]["param"], row["response"]["status_code"])
        for row in rows(server, batch.error_file_id)
    ] == [(number, name, field, 400) for number, (_, name, field) in enumerate(bad, 3)]


def test_an_aborted_line_runs_again_and_a_cancelled_one_does_not(server):
    batch = start(server, [line("short"), line("long", **ENDLESS)])
    server.openai.files.delete(batch.input_file_id)
    wait_for(lambda: num_completed(server, batch) == server.num_requests() == 1)
    server.http.post("/abort_request", json={"abort_all": True})
    server.health()  # by its answer, the loop has obeyed
    wait_for(lambda: server.num_requests() == 1)
    assert server.openai.batches.cancel(batch.id).status == "cancelling"
    batch = ended(server, batch)
    assert (batch.status, batch.error_file_id) == ("cancelled", None)
    assert [row["custom_id"] for row in rows(server, batch.output_file_id)] == ["short"]
    wait_for(lambda: server.num_requests() == 0, seconds=20)


def test_what_cannot_work_is_a_400_that_names_it(server):
    def refused(path, method="POST", **request):
        response = server.http.request(method, path, **request)
        assert response.status_code == 400
        return response.json()["error"]["param"]

    blank = {"file": ("in.jsonl", b"\r\n \n")}
    assert refused("/v1/files", json={}) == "body"
    assert refused("/v1/files", content=b"junk", headers={"content-type": "multipart/form-data; boundary=x"}) == "body"
    whole = httpx.Request("POST", server.url, files=blank, data={"purpose": "batch"})
    cut = {"content": whole.read()[:-38], "headers": {"content-type": whole.headers["content-type"]}}
    assert refused("/v1/files", **cut) == "body"
    assert refused("/v1/files", files={"other": b""}, data={"purpose": "batch"}) == "file"
    assert refused("/v1/files", files=blank, data={"purpose": "vision"}) == "purpose"
    assert refused("/v1/files", files=blank, data={"purpose": "batch", "expires_after[seconds]": 1}) == "expires_after"
    for field, value in ("limit", "0"), ("limit", "many"), ("order", "up"), ("after", "unknown"):
        assert refused("/v1/batches", "GET", params={field: value}) == field
    file = server.openai.files.create(**blank, purpose="batch")
    body = {"input_file_id": file.id, "endpoint": "/v1/completions"}
    assert refused("/v1/batches", json=body) == "input_file_id"
    for field in "endpoint", "completion_window", "metadata", "output_expires_after":
        assert refused("/v1/batches", json={**body, field: "other"}) == field


@pytest.mark.slow
def test_a_killed_server_resumes_with_no_line_lost_or_doubled(checkpoint, tmp_path):
    # The queue is shorter than a step, so lines also meet 503s.
    flags = f"--file-storage-path {tmp_path} --max-total-tokens 8192 --max-running-requests 4 --max-queued-requests 2"
    names = [f"line {i}" for i in range(60)]
    with serve(checkpoint, *flags.split()) as server:
        batch = start(server, [*(line(name, max_tokens=100) for name in names), line("wide", n=3)])
        wait_for(lambda: num_completed(server, batch) >= 5)
        num_before = num_completed(server, batch)
        server.process.kill()
    with serve(checkpoint, *flags.split(), "--served-model-name", "other") as server:
        wait_for(lambda: f"{batch.id} waits for a server of the model" in server.log())
        num_kept = num_completed(server, batch)
        assert num_before <= num_kept < len(names)
    with serve(checkpoint, *flags.split(), "--log-requests") as server:
        batch = ended(server, batch)
        assert [row["custom_id"] for row in rows(server, batch.output_file_id)] == names
        assert server.log().count("ended: Finish(reason='length'") == len(names) - num_kept
        assert "--max-queued-requests" in rows(server, batch.error_file_id)[0]["error"]["message"]
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"index.sqlite3", "files"}
