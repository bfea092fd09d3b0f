"""What the commands print and write: progress, tables and result files."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from radixlm.errors import StartupError

Result = dict[str, Any]
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Remove control characters, with which a model's text could send commands to the terminal."""
    return CONTROLS.sub("", text)


def progress(total: int, label: str, *, hidden: bool = False, initial: int = 0) -> Any:
    """A progress bar on standard error. If that is not a terminal, it is redrawn only every 10 s."""
    from tqdm import tqdm

    interval = 0.2 if os.isatty(2) else 10
    return tqdm(total=total, desc=label, initial=initial, disable=hidden, leave=False, mininterval=interval, unit="")


def show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) >= 1 else f"{value:.3g}"
    return "n/a" if value is None else printable(str(value))


def print_figures(title: str, figures: Mapping[str, Any]) -> None:
    """`Label: value` lines, which scripts can search."""
    print(f" {title} ".center(54, "="))
    for label, value in figures.items():
        print(f"{label + ':':42} {show(value)}")


def table(results: Sequence[Result], headings: Mapping[str, str]) -> str:
    """Markdown that also reads well as it is. `headings` are by key."""
    rows = [list(headings.values()), *([show(result[key]) for key in headings] for result in results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * (width - 1) + ":" for width in widths])
    return "\n".join("| " + " | ".join(map(str.rjust, row, widths)) + " |" for row in rows)


@contextmanager
def writing(path: str | Path) -> Iterator[Path]:
    """Create the file's folder, and turn an `OSError` in the block into a one-line message."""
    try:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        yield file
    except OSError as error:
        raise StartupError(f"{path} cannot be written ({error.strerror}); choose another file") from None


def check_writable(*paths: str | Path | None) -> None:
    """Fail now if a result file cannot be written, and not after a long run."""
    for path in filter(None, paths):
        with writing(path) as file:
            existed = os.path.lexists(file)
            file.open("a").close()
            if not existed:
                file.unlink()


def append_result(path: str | None, result: Result) -> None:
    if path:
        with writing(path) as file, file.open("a") as lines:
            print(json.dumps(result), file=lines)


def write_text(path: str | Path, text: str) -> None:
    with writing(path) as file:
        file.write_text(text, encoding="utf-8", errors="replace")


def import_extra(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise StartupError(f"{purpose} needs {package}; pip install 'radixlm[tools]'") from None
