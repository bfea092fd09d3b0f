"""Reads the data sets that users bring or that the hub has: JSON, JSON Lines, CSV, TSV and Parquet, gzipped or not.

Every fault is reported with the file, the line and the cause. Field names are read without case, with `_` for space.
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from radixlm.errors import StartupError, one_line
from radixlm.tools.reports import import_extra

T = TypeVar("T")

ONE_ARRAY = re.compile(r"\s*\[")
JSON_LINES = re.compile(r"\s*\{")


class DataRecord(NamedTuple):
    path: Path
    place: str  # such as "line 3"
    fields: dict[str, Any]

    def read(self, kind: type[T]) -> T:
        """Convert the record's fields to the struct `kind`."""
        try:
            return msgspec.convert(self.fields, kind, strict=False, builtin_types=(bytes,))
        except msgspec.ValidationError as error:
            hint = f"; it has {', '.join(self.fields)[:200]}" if "missing required" in str(error) else ""
            raise self.fault(f"{error}{hint}") from None

    def fault(self, problem: str) -> StartupError:
        return StartupError(f"{self.path}, {self.place}: {' '.join(problem.split())}")


class HubFiles(NamedTuple):
    repository: str
    pattern: str

    def fetch(self, advice: str) -> list[Path]:
        """Downloaded with a progress bar, unless they are in the cache."""
        from huggingface_hub import errors, snapshot_download

        failure = f"the data set {self.repository}"
        try:
            folder = snapshot_download(self.repository, repo_type="dataset", allow_patterns=[self.pattern])
        except errors.GatedRepoError:
            raise StartupError(
                f"{failure} is gated; accept its terms on Hugging Face and set HF_TOKEN, or {advice}"
            ) from None
        except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
            cause = one_line(error)
            raise StartupError(f"{failure} could not be fetched from Hugging Face; {advice} ({cause})") from None
        if paths := sorted(Path(folder).glob(self.pattern)):
            return paths
        raise StartupError(f"{failure} has no file {self.pattern}; {advice}")


def read_records(paths: Sequence[str | Path], columns: Sequence[str] = ()) -> list[DataRecord]:
    """The records of each file in turn. `columns` are those of a table that has no header."""
    records: list[DataRecord] = []
    for path in (Path(name).expanduser() for name in paths):
        found = [_record(path, place, value) for place, value in _split(path, columns)]
        if not found:
            raise StartupError(f"{path} has no records")
        records += found
    return records


def read_text(name: str) -> str:
    """A file of plain text, with Unix line endings."""
    path = Path(name).expanduser()
    return io.StringIO(_decode(path, _read_bytes(path)), newline=None).read()


def _record(path: Path, place: str, value: Any) -> DataRecord:
    if not isinstance(value, dict):
        raise DataRecord(path, place, {}).fault(f"expected an object with named fields, not {value!r:.40}")
    return DataRecord(path, place, {_plain(name): field for name, field in value.items()})


def _plain(name: str) -> str:
    return "_".join(name.lower().split())


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise StartupError(f"{path} cannot be read ({getattr(error, 'strerror', None) or error})") from None


def _split(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    data = _read_bytes(path)
    if data.startswith(b"PAR1"):
        return _split_parquet(path, data)
    text = _decode(path, data)
    if ONE_ARRAY.match(text):
        return ((f"record {number}", value) for number, value in enumerate(_load(path, text, 1), 1))
    lines = io.StringIO(text, newline=None)  # any line ending, but not U+2028 and its like, which JSON may hold
    if JSON_LINES.match(text) or {".json", ".jsonl"} & set(path.suffixes):
        return ((f"line {n}", _load(path, line.rstrip(), n)) for n, line in enumerate(lines, 1) if line.strip())
    return _split_table(path, lines.readlines(), columns)


def _decode(path: Path, data: bytes) -> str:
    """Detect UTF-8, UTF-16 or UTF-32. Other encodings are refused, since a wrong guess would change the text."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise StartupError(f"{path}, line {line}: this is not {encoding.upper()} text; save it as UTF-8") from None


def _load(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place, cause = f"line {first_line + error.lineno - 1}", f"{error.msg} at column {error.colno}"
    except RecursionError:
        place, cause = f"line {first_line}", "nested too deep"
    raise DataRecord(path, place, {}).fault(f"not valid JSON ({cause}); write one array, or one object on each line")


def _split_parquet(path: Path, data: bytes) -> Iterator[tuple[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "reading Parquet")
    try:
        rows = parquet.ParquetFile(io.BytesIO(data)).read(use_threads=False).to_pylist()
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} is not a whole Parquet file ({one_line(error)})") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _split_table(path: Path, lines: list[str], columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    def count_cells(delimiter: str) -> int:
        return len(next(csv.reader(filter(str.strip, lines), delimiter=delimiter), ()))

    csv.field_size_limit(2**31 - 1)
    delimiter = "\t" if count_cells("\t") > 1 else max(",;", key=count_cells)
    reader, header, number = csv.reader(lines, delimiter=delimiter, strict=True), None, 1
    try:
        for row in reader:
            place, number = f"line {number}", reader.line_num + 1
            if not any(cells := [cell.strip() for cell in row]):
                continue
            if header is None and not _is_headless(cells, columns):
                header = cells
                continue
            header = header or list(columns)
            if len(cells) < len(header) or any(cells[len(header) :]):
                problem = f"it has {len(cells)} cells, and the first row has {len(header)}"
                raise DataRecord(path, place, {}).fault(
                    f"{problem}; begin with the header, and quote cells that hold commas"
                )
            yield place, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise DataRecord(path, f"line {number}", {}).fault(f"not valid CSV ({error}); check its quotes") from None


def _is_headless(first_row: list[str], columns: Sequence[str]) -> bool:
    fits = 0 < len(columns) <= len(first_row) and not any(first_row[len(columns) :])
    return fits and not {name for name in columns if len(name) > 1} & set(map(_plain, first_row))
