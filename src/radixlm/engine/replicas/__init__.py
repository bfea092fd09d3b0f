"""Data parallelism (--dp-size): several engine cores, each in its own process, behind one `Transport`."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from radixlm.config import ServerArgs
from radixlm.errors import StartupError

if TYPE_CHECKING:
    from radixlm.engine.frontend import Transport


def has_single_core(args: ServerArgs) -> bool:
    return args.num_replicas == 1 and not args.use_ray


def open_transport(args: ServerArgs, single: Callable[[ServerArgs], Transport]) -> Transport:
    """`single(args)`, unless the settings ask for replicas or Ray. Only then is the rest of this package imported."""
    if has_single_core(args):
        return single(args)
    from radixlm.engine.replicas.replica_set import ReplicaSet

    if not args.use_ray:
        from radixlm.engine.replicas.local_launcher import LocalLauncher

        return ReplicaSet(args, LocalLauncher(args).launch)
    if find_spec("ray") is None:
        raise StartupError("--use-ray needs Ray; in a clone of radixlm, run pip install '.[ray]'")
    from radixlm.engine.replicas.ray_launcher import RayLauncher

    return ReplicaSet(args, RayLauncher(args).launch)
