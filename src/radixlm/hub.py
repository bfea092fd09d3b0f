"""Turns a model's name, a folder or a Hugging Face id, into a local folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from radixlm.config import ServerArgs
from radixlm.errors import StartupError


def fetch(name: str, patterns: Sequence[str], args: ServerArgs) -> Path:
    """The folder that holds `name`'s files matching `patterns`, downloaded with a progress bar if need be."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise StartupError(f"{name!r} is not a folder; give a checkpoint folder or a Hugging Face id such as org/model")

    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(name, revision=args.revision, cache_dir=args.download_dir, allow_patterns=list(patterns))
        )
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
        cause = " ".join(str(error).split())[:300]
        raise StartupError(
            f"{name!r} is not a folder and could not be fetched from Hugging Face; "
            f"check the name, the network and, for a gated model, HF_TOKEN ({cause})"
        ) from error
