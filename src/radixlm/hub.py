"""Turns a model's name, which is a folder or an id on Hugging Face or ModelScope, into a local folder.

A branch can move while a server runs. `pin_revisions` therefore resolves each one once, at start-up, and records the
commits in the settings that every process gets, including a replica that restarts days later.
"""

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

from radixlm.config import ServerArgs
from radixlm.config.adapters import parse_paths
from radixlm.errors import StartupError, one_line

USE_MODELSCOPE = "SGLANG_USE_MODELSCOPE"
QUIET_SECONDS = 2  # a download or a load shows its progress only after so long


def fetch(name: str, patterns: Sequence[str], args: ServerArgs, ignored: Sequence[str] = ()) -> Path:
    """The folder that holds `name`'s files matching `patterns`. They are downloaded if need be, unless `ignored`."""
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder)
    if is_path(name):
        raise StartupError(f"{name!r} is not a folder; give a checkpoint folder or a Hugging Face id such as org/model")
    download = _from_modelscope if _uses_modelscope() else _from_hugging_face
    root = os.path.expanduser(args.download_dir) if args.download_dir else None
    return Path(download(name, list(patterns), list(ignored), find_revision(name, args), root))


def find_cache_folder() -> Path:
    """Where radixlm keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "radixlm")


def list_matches(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """The files that `fetch` has downloaded for these patterns, in which * also matches a slash."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return [folder / name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def split_tag(name: str) -> tuple[str, str]:
    """ORG/REPO:Q4_K_M names one of a repository's GGUF files. Other names have an empty tag."""
    repository, _, tag = name.partition(":")
    return (name, "") if is_path(name) or not tag else (repository.removeprefix("hf.co/"), tag)


def report_no_config(name: str) -> StartupError:
    tagged = "a GGUF file" if is_path(name) else f"for GGUF a type, as in {name}:Q4_K_M"
    return StartupError(f"{name!r} has no config.json; give a checkpoint in the Hugging Face format, or {tagged}")


def fetch_adapter(name: str, args: ServerArgs) -> Path:
    """--revision is the model's, so an adapter comes from its main branch."""
    return fetch(name, ["adapter_config.json", "adapter_model.*"], replace(args, revision=None))


def pin_revisions(args: ServerArgs) -> ServerArgs:
    """`args` with the current commit of every Hugging Face id that they name, unless they have one for it already."""
    sources = [(args.model_path, args.revision), (args.tokenizer_path, args.revision)]
    sources.append((args.speculative_draft_model_path, args.speculative_draft_model_revision))
    sources += [(path.lora_path, None) for path in parse_paths(args.lora_paths).values()]
    commits = json.loads(args.resolved_revisions)
    for name, revision in sources:
        if name and (key := _key(name, revision)) not in commits and (commit := find_commit(name, revision, args)):
            commits[key] = commit
    return replace(args, resolved_revisions=json.dumps(commits))


def find_commit(name: str, revision: str | None, args: ServerArgs) -> str | None:
    """The commit that a revision stands for now, or in the cache if the hub is away. Only Hugging Face ids have one."""
    if is_path(name) or _uses_modelscope():
        return None
    configs = ["config.json", "adapter_config.json", "tokenizer_config.json"]  # it has one of these, whatever it is
    repository, tag = split_tag(name)
    return fetch(
        repository, [".gitattributes"] if tag else configs, replace(args, revision=revision, resolved_revisions="{}")
    ).name


def find_revision(name: str, args: ServerArgs) -> str | None:
    """The commit that `name` is pinned to, or else --revision."""
    commit = json.loads(args.resolved_revisions).get(_key(name, args.revision))
    return args.revision if commit is None else str(commit)


def _key(name: str, revision: str | None) -> str:
    return f"{split_tag(name)[0]}@{revision or 'main'}"


def is_path(name: str) -> bool:
    """Unlike `Path`, `os.path` does not raise for a name that cannot exist."""
    return os.path.exists(name) or name.startswith(("/", ".", "~"))


def _uses_modelscope() -> bool:
    return os.environ.get(USE_MODELSCOPE, "").lower() in ("1", "true")


def _from_hugging_face(
    name: str, patterns: list[str], ignored: list[str], revision: str | None, root: str | None
) -> str:
    from huggingface_hub import errors, snapshot_download

    download = partial(
        snapshot_download,
        name,
        revision=revision,
        cache_dir=root,
        allow_patterns=patterns,
        ignore_patterns=ignored,
        tqdm_class=_define_progress_bar(),
    )
    try:
        return download()
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{name!r} is gated; ask for access on its Hugging Face page, and set HF_TOKEN to a token of that account"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{name!r} has no revision {revision or 'main'!r}; check --revision") from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError(
            f"{name!r} is neither a folder nor a model on Hugging Face; check the name or, if it is private, HF_TOKEN"
        ) from error
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
        if getattr(error, "errno", None) is None:  # the hub is at fault, not the disk
            # For a commit, some versions of the client ask the hub for a list of files even though all are cached.
            with suppress(Exception):
                return download(local_files_only=True)
        raise _explain(name, "Hugging Face", "HF_TOKEN", error) from error


@cache
def _define_progress_bar() -> Any:
    """The client draws several bars for each call, even if it finds every file in the cache."""
    from huggingface_hub.utils.tqdm import tqdm

    class LateProgressBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._shown_from = time.monotonic() + QUIET_SECONDS
            super().__init__(*arguments, **options | {"delay": QUIET_SECONDS, "leave": False})

        def display(self, *arguments: Any, **options: Any) -> Any:  # `delay` does not hold back an explicit refresh
            return time.monotonic() >= self._shown_from and super().display(*arguments, **options)

    return LateProgressBar


def _from_modelscope(name: str, patterns: list[str], ignored: list[str], revision: str | None, root: str | None) -> str:
    try:
        from modelscope import snapshot_download
    except ImportError as error:
        raise StartupError(f"{USE_MODELSCOPE} needs ModelScope's client; pip install 'radixlm[modelscope]'") from error
    try:
        return str(
            snapshot_download(name, revision=revision, cache_dir=root, allow_patterns=patterns, ignore_patterns=ignored)
        )
    except Exception as error:
        raise _explain(name, "ModelScope", "MODELSCOPE_API_TOKEN", error) from error


def _explain(name: str, site: str, token: str, error: Exception) -> StartupError:
    cause = one_line(error)
    return StartupError(
        f"{name!r} is not a folder and could not be fetched from {site}; "
        f"check the name, the network, the disk and, for a gated model, {token} ({cause})"
    )
