"""Checks the flags for tensor, pipeline, expert and data parallelism, and reads the environment of torchrun."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from radixlm.errors import StartupError

if TYPE_CHECKING:
    from radixlm.config.args import ServerArgs

SHUT_DOWN = "the engine has been shut down"  # the only stop reason that is not a failure


def check_ranks(args: ServerArgs) -> None:
    if args.num_ranks % args.nnodes:
        raise StartupError(f"--nnodes {args.nnodes} must divide --tp-size times --pp-size, which is {args.num_ranks}")
    if args.node_rank >= args.nnodes:
        raise StartupError(f"--node-rank must be less than --nnodes, which is {args.nnodes}")
    if args.use_ray:
        if args.node_rank or args.dist_init_addr:
            raise StartupError("Ray places the ranks; leave out --node-rank and --dist-init-addr")
    elif args.dist_init_addr:
        split_address(args.dist_init_addr)
    elif args.nnodes > 1:
        raise StartupError("--nnodes needs --dist-init-addr: the first machine's address, and a free port on it")
    if args.num_replicas > 1 and args.dist_init_addr:
        raise StartupError("--dp-size replicas cannot meet at one --dist-init-addr; start a server for each instead")
    if args.tp_size % args.ep_size:
        raise StartupError(f"--ep-size {args.ep_size} must divide --tp-size, which is {args.tp_size}")
    if args.tp_size % args.attention_dp_size:
        raise StartupError(
            f"with --enable-dp-attention, --dp-size {args.dp_size} must divide --tp-size, which is {args.tp_size}"
        )
    if args.enable_deterministic_inference and args.tp_size > 2:
        raise StartupError(
            "--enable-deterministic-inference allows --tp-size 2 at most: more ranks add in an order that depends on "
            "the step; use --pp-size"
        )


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise StartupError(f"--dist-init-addr must be host:port, not {address!r}")
    return host.strip("[]"), int(port)


def list_own_ranks(args: ServerArgs) -> range:
    """The ranks that run on this machine."""
    count = args.num_ranks // args.nnodes
    return range(args.node_rank * count, (args.node_rank + 1) * count)


def describe_death(rank: int) -> str:
    return f"rank {rank} ended unexpectedly, and with it the engine; if memory ran out, lower --mem-fraction-static"


def describe_silence(rank: int, seconds: float) -> str:
    return f"rank {rank} has not answered for {seconds:g} s (--rank-timeout); check its machine and the network"


def follow_torchrun(args: ServerArgs) -> ServerArgs:
    """Under torchrun, each process is one rank, and so counts as a machine."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or (count := int(os.environ.get("WORLD_SIZE", 1))) == 1:
        return args
    if count != args.num_ranks or args.nnodes > 1 or args.num_replicas > 1:
        raise StartupError(
            f"torchrun started {count} processes; make --tp-size times --pp-size {count}, "
            "and leave out --nnodes and --dp-size"
        )
    rank, gpu = int(os.environ["RANK"]), args.base_gpu_id + int(os.environ["LOCAL_RANK"]) * args.gpu_id_step
    return replace(args, nnodes=count, node_rank=rank, base_gpu_id=gpu, dist_init_addr=_find_master())


def uses_agent_store(address: str) -> bool:
    """Whether torchrun's agent already serves a TCPStore at this address."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and address == _find_master()


def _find_master() -> str:
    return f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
