import asyncio
import json
import resource
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from radixlm import EngineError, RequestError, ServerArgs, StartupError
from radixlm.server.app import create_app
from radixlm.server.batches import AsyncBatchStore, BatchRunner, objects, runner
from radixlm.server.batches.lines import read_lines
from radixlm.server.batches.objects import BatchObject, FileObject
from radixlm.server.batches.store import INDEX, BatchStore

ENDPOINT = "/v1/completions"
LINES = [json.dumps({"custom_id": name, "body": {"prompt": name}}, ensure_ascii=False) for name in ("a", "é\x85", "c")]


@pytest.fixture
def store(tmp_path):
    with closing(BatchStore(tmp_path)) as store:
        yield store


def add_file(store, content):
    name = store.begin_upload()
    store.extend_upload(name, content)
    return store.finish_upload(name, "in")


def add_batch(store, lines=LINES):
    return store.add_batch(add_file(store, "\n".join(lines).encode()).id, ENDPOINT, "model", None)


def open_storage(path, **settings):
    return AsyncBatchStore(ServerArgs(model_path="none", file_storage_path=path, **settings))


def contents(store):
    return {file.id: store._files.find(file.id).read_bytes() for file in store.find(FileObject)}


def with_routes(folder, use, **settings):
    """Runs `use(client, app)` against the real routes. They need no model."""
    app = create_app(ServerArgs(model_path="model"))
    ready = SimpleNamespace(chosen={"max_running_requests": 1})
    app.state.models.only.frontend = SimpleNamespace(ready=ready)
    with closing(open_storage(folder, **settings)) as app.state.storage:
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost/v1")
        asyncio.run(asyncio.wait_for(use(client, app), 60))


async def upload(client, content, piece=None):
    """In pieces of this size, and then without a Content-Length."""
    whole = httpx.Request("POST", "http://localhost", files={"file": ("in", content)}, data={"purpose": "batch"})
    body, headers = whole.read(), {"content-type": whole.headers["content-type"]}

    async def pieces():
        for start in range(0, len(body), piece):
            yield body[start : start + piece]

    return await client.post("/files", content=pieces() if piece else body, headers=headers)


def rows(store, file_id):
    with store.open_file(file_id) as file:
        return [json.loads(row) for row in file]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \r\n\t\r\n\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "in").write_bytes((ending + ending.join(LINES)).encode(encoding))
    found = [(json.loads(line.body)["prompt"], failure) for line, failure in read_lines(tmp_path / "in", ENDPOINT)]
    assert found == [("a", None), ("é\x85", None), ("c", None)]


def test_bytes_that_are_not_utf8_fail_their_own_line(tmp_path):
    (tmp_path / "in").write_bytes("\n".join(LINES).encode("latin-1"))
    assert [failure is None for _, failure in read_lines(tmp_path / "in", ENDPOINT)] == [True, False, True]


def test_a_file_with_too_many_lines_leaves_no_batch(store, monkeypatch):
    monkeypatch.setattr("radixlm.server.batches.lines.MAX_LINES", 2)
    with pytest.raises(RequestError, match="split the file"):
        add_batch(store)
    assert store.find(BatchObject) == []


def test_a_line_keeps_its_first_result_and_the_rest_expire(store, monkeypatch):
    batch = add_batch(store)
    _, work, _ = store.pending(store.end_finished_batches(), 0, 10)
    store.record([(work, work.line.success(1)), (work, work.line.success(2))])
    monkeypatch.setattr(objects, "now", lambda: batch.expires_at)
    assert store.end_finished_batches() == []
    batch = store.get(BatchObject, batch.id)
    assert (batch.status, batch.request_counts) == ("expired", objects.RequestCounts(total=3, completed=1, failed=2))
    assert [row["response"]["body"] for row in rows(store, batch.output_file_id)] == [1]
    expired = [(row["custom_id"], row["error"]["code"]) for row in rows(store, batch.error_file_id)]
    assert expired == [("a", "batch_expired"), ("c", "batch_expired")]


def test_a_batch_that_failed_while_ending_ends_again_and_leaves_no_stray_file(tmp_path, monkeypatch):
    with closing(BatchStore(tmp_path)) as store:
        batch = add_batch(store)
        store.record((work, work.line.success(work.line.number)) for work in store.pending([batch], 0, 10))
        put = store._put
        monkeypatch.setattr(store, "_put", lambda item: put(item) if isinstance(item, FileObject) else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store.end_finished_batches()
    (tmp_path / "files/notes.txt").touch()
    with closing(BatchStore(tmp_path)) as store:
        store.end_finished_batches()
        batch = store.get(BatchObject, batch.id)
        assert [row["response"]["body"] for row in rows(store, batch.output_file_id)] == [1, 2, 3]
    assert {path.name for path in tmp_path.glob("files/*")} == {batch.input_file_id, batch.output_file_id, "notes.txt"}


def test_a_folder_from_the_first_release_opens_whole(tmp_path, monkeypatch):
    """A server at commit f6284be wrote the folder, and got SIGTERM during a batch. Never regenerate the archive.

    `replies.json` is what that server answered for each path just before.
    """
    with zipfile.ZipFile(Path(__file__).with_name("storage_v1.zip")) as archive:
        archive.extractall(tmp_path)
    replies = json.loads((tmp_path / "replies.json").read_text())
    unfinished, completed = json.loads(replies["/batches"])["data"]
    assert (tmp_path / "storage" / f"{INDEX}-wal").stat().st_size
    assert (unfinished["status"], completed["status"]) == ("in_progress", "completed")

    async def answer_line(frontend, endpoint, line):
        return line.success("resumed")

    async def use(client, app):
        assert {path: (await client.get(path)).text for path in replies} == replies
        running = asyncio.create_task(BatchRunner(app.state.storage, app.state.models).run())
        while (batch := (await client.get("/batches/" + unfinished["id"])).json())["status"] != "completed":
            await asyncio.sleep(0.01)
        running.cancel()
        output = (await client.get(f"/files/{batch['output_file_id']}/content")).text
        first, second = (json.loads(row)["response"]["body"] for row in output.splitlines())
        assert (first["object"], second) == ("text_completion", "resumed")

    monkeypatch.setattr(objects, "now", lambda: unfinished["created_at"])
    monkeypatch.setattr(runner, "answer_line", answer_line)
    with_routes(tmp_path / "storage", use)


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / INDEX)) as db:
        db.execute("PRAGMA user_version = 2")
    before = (tmp_path / INDEX).read_bytes()
    with pytest.raises(StartupError, match="needs a later release"):
        open_storage(tmp_path)
    assert (tmp_path / INDEX).read_bytes() == before


def test_a_folder_has_one_user_at_a_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    second = open_storage(None)
    assert not list(tmp_path.iterdir())
    with closing(BatchStore(tmp_path / "radixlm_storage")):
        with pytest.raises(StartupError, match="another server is using it"):
            open_storage("radixlm_storage")
        with pytest.raises(EngineError, match="another --file-storage-path"):
            asyncio.run(open_storage(None).use(BatchStore.end_finished_batches))
    assert asyncio.run(second.use(BatchStore.end_finished_batches)) == []
    second.close()
    open_storage("radixlm_storage").close()


def test_the_index_and_the_files_hold_everything_even_while_the_store_is_open(tmp_path):
    with closing(BatchStore(tmp_path / "live")) as store:
        batch, files = add_batch(store), [add_file(store, b"%d" % number) for number in range(5)]
        shutil.copytree(tmp_path / "live", tmp_path / "copy", ignore=shutil.ignore_patterns(f"{INDEX}-*"))
    assert {path.name for path in (tmp_path / "live").iterdir()} == {INDEX, "files"}
    with closing(BatchStore(tmp_path / "copy")) as store:
        assert (store.find(FileObject)[1:], store.find(BatchObject)) == (files, [batch])


@pytest.mark.parametrize("lost", [[], [f"{INDEX}-wal"], [f"{INDEX}-wal", INDEX]])
def test_no_file_is_lost_with_the_write_ahead_log_or_the_index(tmp_path, lost):
    """The first release left its latest commits in a write-ahead log."""
    with closing(BatchStore(tmp_path / "live")) as store:
        store._db.executescript("PRAGMA journal_mode = WAL")
        batch = add_batch(store)
        store.record((work, work.line.success(1)) for work in store.pending([batch], 0, 10))
        store.end_finished_batches()
        expected, described = contents(store), store.find(FileObject)
        shutil.copytree(tmp_path / "live", tmp_path / "copy", ignore=shutil.ignore_patterns(*lost))
    with closing(BatchStore(tmp_path / "copy")) as store:
        assert contents(store) == expected
        assert [store.get(FileObject, file.id).purpose for file in described] == ["batch", "batch_output"]
        assert lost or (store.find(FileObject), len(store.find(BatchObject))) == (described, 1)
        assert not (tmp_path / "copy" / f"{INDEX}-wal").exists()
        with pytest.raises(StartupError, match="another server is using it"):
            open_storage(tmp_path / "copy")


def test_opening_removes_only_partial_files_and_those_that_a_client_deleted(tmp_path):
    with closing(BatchStore(tmp_path)) as store:
        kept, deleted = add_file(store, b"a"), add_file(store, b"b")
        store.delete_file(deleted.id)
        (tmp_path / "files" / deleted.id).write_bytes(b"b")
        store.extend_upload(store.begin_upload(), b"half")
    with closing(BatchStore(tmp_path)) as store:
        assert (
            [path.name for path in tmp_path.glob("files/*")]
            == [file.id for file in store.find(FileObject)]
            == [kept.id]
        )


def test_an_upload_is_stored_exactly_however_it_arrives(tmp_path):
    async def use(client, app):
        content = b"\r\n--a\r\n\r\n--\xff\r"
        for piece in 1, 7, None:
            name = (await upload(client, content, piece)).json()["id"]
            assert (await client.get(f"/files/{name}/content")).content == content
        (tmp_path / "files" / name).unlink()
        assert "is missing from the storage folder" in (await client.get(f"/files/{name}/content")).text

    with_routes(tmp_path, use)


def test_the_store_has_a_size_limit(tmp_path):
    async def use(client, app):
        name = (await upload(client, b"{}\n" * 200_000)).json()["id"]
        small = (await upload(client, b"1\n" * 2000)).json()["id"]  # its errors are far larger than it is
        replies = [await upload(client, bytes(600_000), piece) for piece in (None, 100_000)]
        for each in name, small:
            replies.append(await client.post("/batches", json={"input_file_id": each, "endpoint": ENDPOINT}))
        assert [(reply.status_code, "--max-file-storage-gb" in reply.text) for reply in replies] == [(413, True)] * 4
        assert {path.name for path in tmp_path.glob("files/*")} == {name, small}
        await client.delete(f"/files/{name}")
        assert (await upload(client, bytes(600_000))).status_code == 200

    with_routes(tmp_path, use, max_file_storage_gb=0.001)


def test_a_batch_waits_while_its_results_have_no_room(tmp_path, monkeypatch):
    async def answer_line(frontend, endpoint, line):
        return line.success("x" * 200_000)

    async def use(client, app):
        async def wait_for(condition):
            while not condition(batch := (await client.get("/batches/" + created["id"])).json()):
                await asyncio.sleep(0.01)
            return batch

        filler = (await upload(client, bytes(800_000))).json()["id"]
        body = {"input_file_id": (await upload(client, "\n".join(LINES).encode())).json()["id"], "endpoint": ENDPOINT}
        created = (await client.post("/batches", json=body)).json()
        running = asyncio.create_task(BatchRunner(app.state.storage, app.state.models).run())
        await wait_for(lambda batch: batch["errors"])
        await asyncio.sleep(0.1)
        waiting = await wait_for(lambda batch: True)
        assert (waiting["request_counts"]["completed"], waiting["errors"]["data"][0]["code"]) == (1, "storage_full")
        await client.delete(f"/files/{filler}")
        ended = await wait_for(lambda batch: batch["status"] == "completed")
        assert (ended["request_counts"]["completed"], ended["errors"]) == (3, None)
        running.cancel()

    monkeypatch.setattr(runner, "answer_line", answer_line)
    with_routes(tmp_path, use, max_file_storage_gb=0.001)


def test_a_full_disk_gives_one_error_for_an_upload_of_any_size(tmp_path):
    async def use(client, app):
        kept = (await upload(client, b"kept")).json()
        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, hard))  # so that writes fail in any folder
        try:
            replies = [await upload(client, bytes(size), 1 << 16) for size in (10, 3 << 20)]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
        await app.state.storage.use(lambda store: store._db.execute("PRAGMA max_page_count = 1").fetchall())
        form = {"files": {"file": ("n" * 4000, b"")}, "data": {"purpose": "batch"}}  # only the index has to grow
        replies.append(await client.post("/files", **form))
        ((status, message),) = {(reply.status_code, reply.json()["message"]) for reply in replies}
        assert status == 507 and f"the disk that holds '{tmp_path}' is full" in message
        assert (await client.get("/files")).json()["data"] == [kept]
        assert [path.name for path in tmp_path.glob("files/*")] == [kept["id"]]

    with_routes(tmp_path, use)
