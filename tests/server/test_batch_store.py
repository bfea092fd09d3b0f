import asyncio
import io
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from radixlm import EngineError, RequestError, StartupError
from radixlm.server.batches import Storage, objects
from radixlm.server.batches.lines import read_lines
from radixlm.server.batches.objects import Batch, File
from radixlm.server.batches.store import INDEX, Store

ENDPOINT = "/v1/completions"
LINES = [json.dumps({"custom_id": name, "body": {"prompt": name}}, ensure_ascii=False) for name in ("a", "é\x85", "c")]


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path)) as store:
        yield store


def add_batch(store, lines=LINES):
    return store.add_batch(store.add_file("in", io.BytesIO("\n".join(lines).encode())).id, ENDPOINT, "model", None)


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
    assert store.find(Batch) == []


def test_a_line_keeps_its_first_result_and_the_rest_expire(store, monkeypatch):
    batch = add_batch(store)
    _, work, _ = store.pending(store.settle(), 0, 10)
    store.record([(work, work.line.success(1)), (work, work.line.success(2))])
    monkeypatch.setattr(objects, "now", lambda: batch.expires_at)
    assert store.settle() == []
    batch = store.get(Batch, batch.id)
    assert (batch.status, batch.request_counts) == ("expired", objects.Counts(total=3, completed=1, failed=2))
    assert [row["response"]["body"] for row in rows(store, batch.output_file_id)] == [1]
    expired = [(row["custom_id"], row["error"]["code"]) for row in rows(store, batch.error_file_id)]
    assert expired == [("a", "batch_expired"), ("c", "batch_expired")]


def test_a_batch_that_failed_while_ending_ends_again_and_leaves_no_stray_file(tmp_path, monkeypatch):
    with closing(Store(tmp_path)) as store:
        batch = add_batch(store)
        store.record((work, work.line.success(work.line.number)) for work in store.pending([batch], 0, 10))
        put = store._put
        monkeypatch.setattr(store, "_put", lambda item: put(item) if isinstance(item, File) else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store.settle()
    (tmp_path / "files/notes.txt").touch()
    with closing(Store(tmp_path)) as store:
        store.settle()
        batch = store.get(Batch, batch.id)
        assert [row["response"]["body"] for row in rows(store, batch.output_file_id)] == [1, 2, 3]
    assert {path.name for path in tmp_path.glob("files/*")} == {batch.input_file_id, batch.output_file_id, "notes.txt"}


def test_format_1_opens_and_resumes(tmp_path, monkeypatch):
    """The dump was written by the first release that had batches. Never regenerate it."""
    with closing(sqlite3.connect(tmp_path / INDEX)) as db:
        db.executescript(Path(__file__).with_name("storage_v1.sql").read_text())
    monkeypatch.setattr(objects, "now", lambda: 0)
    with closing(Store(tmp_path)) as store:
        (batch,) = store.settle()
        (work,) = store.pending([batch], 0, 10)
        store.record([(work, work.line.success(json.loads(work.line.body)))])
        store.settle()
        batch = store.get(Batch, batch.id)
        assert [row["response"]["body"] for row in rows(store, batch.output_file_id)] == ["done", {"prompt": "c"}]
        assert [row["error"]["line"] for row in rows(store, batch.error_file_id)] == [2]
        assert store.get(File, batch.input_file_id).filename == "in"


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / INDEX)) as db:
        db.execute("PRAGMA user_version = 2")
    before = (tmp_path / INDEX).read_bytes()
    with pytest.raises(StartupError, match="needs a later release"):
        Storage(str(tmp_path))
    assert (tmp_path / INDEX).read_bytes() == before


def test_a_folder_has_one_user_at_a_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    second = Storage(None)
    assert not list(tmp_path.iterdir())
    with closing(Store(tmp_path / "radixlm_storage")):
        with pytest.raises(StartupError, match="another server is using it"):
            Storage("radixlm_storage")
        with pytest.raises(EngineError, match="another --file-storage-path"):
            asyncio.run(Storage(None).use(Store.settle))
    assert asyncio.run(second.use(Store.settle)) == []
