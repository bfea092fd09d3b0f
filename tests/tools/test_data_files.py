import gzip
import json
from pathlib import Path

import pytest
from standins import jsonl, parquet

from radixlm.errors import StartupError
from radixlm.tools.data_files import read_records

ROWS = [{"question": 'Ça, "va"?\nOui\u2028; 好', "answer": "1"}, {"question": "b", "answer": "2"}]
CELL = '"Ça, ""va""?\nOui\u2028; 好"'
TEXTS = {
    "jsonl": jsonl(ROWS).replace("}\n", "}\n \n"),
    "json": json.dumps(ROWS, ensure_ascii=False, indent=1),
    "csv": f"Question, Answer\n{CELL},1\n,\nb,2",
    "semicolons": f"question;answer\n{CELL};1\nb;2;\n",
    "headless": f"{CELL}\t1\nb\t2\n",
}


def read(data):
    Path("data").write_bytes(data)
    return [record.fields for record in read_records(["data"], ("question", "answer"))]


@pytest.mark.parametrize("form", TEXTS)
def test_every_spelling_of_a_file_gives_the_same_records(form):
    for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32":
        for ending in "\n", "\r\n", "\r":
            data = f"\n{TEXTS[form]}".replace("\n", ending).encode(encoding)
            assert read(data) == read(gzip.compress(data)) == ROWS


def test_parquet():
    assert read(parquet(ROWS)) == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{"a": 1}\n\n{"a": "é"}'.encode("cp1252"), "line 3: this is not UTF-8 text; save it as UTF-8"),
        (b'{"a": 1}\n\n{"a": \n', "line 3: not valid JSON"),
        (b'[\n{"a": 1}\n{"a": 2}]', "line 3: not valid JSON"),
        (b'{"a": 1}\n[1]', "line 2: expected an object"),
        (b'{"a": ' * 100_000, "line 1: not valid JSON"),
        (b'question,answer\n"a\nb",1\nc,d,2', "line 4: it has 3 cells"),
        (b'question,answer\n"a,1\nb,2', "line 2: not valid CSV"),
        (b"PAR1...", "not a whole Parquet file"),
        (gzip.compress(b"{}")[:-3], "cannot be read"),
        (gzip.compress(b"{}")[:10] + b"\xff" * 20, "cannot be read"),
        (b" \n", "has no records"),
    ],
    ids=range(11),
)
def test_a_fault_has_its_line_and_cause(data, message):
    with pytest.raises(StartupError, match=message):
        read(data)
