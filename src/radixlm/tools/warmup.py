"""`radixlm warmup`."""

import logging
from argparse import SUPPRESS, ArgumentParser, Namespace

from radixlm.tools.flags import add_launch_flags, resolve_served

logger = logging.getLogger(__name__)


def add_flags(parser: ArgumentParser) -> None:
    add_launch_flags(parser, listed=True)
    parser.add_argument("--timeout", help=SUPPRESS)  # of SGLang's compile_deep_gemm


def run(options: Namespace) -> None:
    served = resolve_served(options)
    if options.timeout:
        logger.warning("--timeout has no effect in radixlm")
    from radixlm.engine.api import Engine

    for args in served if isinstance(served, list) else [served]:
        Engine(server_args=args).shutdown()
    logger.info("The model's files and kernels are cached.")
