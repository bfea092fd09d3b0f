"""Data parallelism: several loops, each in a process of its own, behind one transport."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from radixlm.config import ServerArgs

if TYPE_CHECKING:
    from radixlm.engine.frontend import Transport


def open_transport(args: ServerArgs, single: Callable[[ServerArgs], Transport]) -> Transport:
    """`single`, unless the settings ask for more than one loop. Only then is the rest of this package imported."""
    if args.dp_size == 1:
        return single(args)
    from radixlm.engine.replicas.fleet import Fleet
    from radixlm.engine.replicas.local import Machine

    return Fleet(args, Machine(args).launch)
