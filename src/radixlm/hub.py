"""Turns a model's name, a folder or an id on Hugging Face or ModelScope, into a local folder."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from radixlm.config import ServerArgs
from radixlm.errors import StartupError

USE_MODELSCOPE = "SGLANG_USE_MODELSCOPE"


def fetch(name: str, patterns: Sequence[str], args: ServerArgs) -> Path:
    """The folder that holds `name`'s files matching `patterns`, downloaded with a progress bar if need be."""
    folder = os.path.expanduser(name)  # unlike `Path`, these do not raise for a name that cannot exist
    if os.path.isdir(folder):
        return Path(folder)
    if os.path.exists(folder) or name.startswith(("/", ".", "~")):
        raise StartupError(f"{name!r} is not a folder; give a checkpoint folder or a Hugging Face id such as org/model")
    download = _from_modelscope if os.environ.get(USE_MODELSCOPE, "").lower() in ("1", "true") else _from_hugging_face
    cache = os.path.expanduser(args.download_dir) if args.download_dir else None
    return Path(download(name, list(patterns), args.revision, cache))


def fetch_adapter(name: str, args: ServerArgs) -> Path:
    """--revision is the model's, so an adapter comes from its main branch."""
    return fetch(name, ["adapter_config.json", "adapter_model.*"], replace(args, revision=None))


def _from_hugging_face(name: str, patterns: list[str], revision: str | None, cache: str | None) -> str:
    from huggingface_hub import errors, snapshot_download

    try:
        return snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=patterns)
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
        raise _explain(name, "Hugging Face", "HF_TOKEN", error) from error


def _from_modelscope(name: str, patterns: list[str], revision: str | None, cache: str | None) -> str:
    try:
        from modelscope import snapshot_download
    except ImportError as error:
        raise StartupError(f"{USE_MODELSCOPE} needs ModelScope's client; pip install 'radixlm[modelscope]'") from error
    try:
        return str(snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=patterns))
    except Exception as error:
        raise _explain(name, "ModelScope", "MODELSCOPE_API_TOKEN", error) from error


def _explain(name: str, site: str, token: str, error: Exception) -> StartupError:
    cause = " ".join(str(error).split())[:300]
    return StartupError(
        f"{name!r} is not a folder and could not be fetched from {site}; "
        f"check the name, the network, the disk and, for a gated model, {token} ({cause})"
    )
