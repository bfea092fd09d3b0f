"""`radixlm serve`."""

from argparse import ArgumentParser, Namespace

from radixlm.tools.flags import add_launch_flags, resolve_args


def add_flags(parser: ArgumentParser) -> None:
    add_launch_flags(parser, listed=True)


def run(options: Namespace) -> None:
    args = resolve_args(options)
    from radixlm.server.launch import serve

    serve(args)
