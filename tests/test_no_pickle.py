import re
from pathlib import Path

import radixlm

# Python's serialisers that can run code, and what uses them: process pools, and PyTorch's files and collectives.
UNSAFE = re.compile(
    r"^\s*(import|from) (\w*pickle|dill|marshal|shelve|multiprocessing|torch\.multiprocessing)\b"
    r"|ProcessPoolExecutor|allow_pickle|(?<![.\w])torch\.(load|save)\(|\.(\w*gather|scatter|broadcast|send|recv)_object",
    re.MULTILINE,
)


def test_only_the_reader_of_a_checkpoints_bin_files_comes_near_pickle():
    package = Path(radixlm.__file__).parent
    found = [path.relative_to(package).as_posix() for path in package.rglob("*.py") if UNSAFE.search(path.read_text())]
    assert found == ["model_loader/weight_files.py"]
