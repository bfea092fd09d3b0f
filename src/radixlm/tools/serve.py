"""`radixlm serve`."""

from argparse import ArgumentParser, Namespace

from radixlm.tools.flags import add_launch_flags, resolve_served


def add_flags(parser: ArgumentParser) -> None:
    add_launch_flags(parser, listed=True)


def run(options: Namespace) -> None:
    served = resolve_served(options)
    from radixlm.server.launch import serve, serve_several

    if isinstance(served, list):
        serve_several(served)
    else:
        serve(served)
