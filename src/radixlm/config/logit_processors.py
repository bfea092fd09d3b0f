"""Parses --logit-processors."""

import re

from radixlm.errors import StartupError

KEPT_TOKENS = "return_top_p_token_ids"  # the one key of `custom_params` that names no processor


def parse_processors(entries: tuple[str, ...] | None) -> dict[str, str]:
    """From each name to its `module:class`."""
    targets: dict[str, str] = {}
    for entry in entries or ():
        if not (found := re.fullmatch(r"([\w-]+)=([\w.]+:[\w.]+)", entry)):
            raise StartupError(f"each of --logit-processors must be name=module:class, not {entry!r}")
        if found[1] in (*targets, KEPT_TOKENS):
            raise StartupError(f"the name {found[1]} in --logit-processors is taken; choose another")
        targets[found[1]] = found[2]
    return targets
