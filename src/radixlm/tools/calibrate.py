"""`radixlm calibrate`: makes the channel config of double sparsity from a text."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from radixlm.errors import StartupError
from radixlm.tools.data_files import read_text
from radixlm.tools.flags import add_launch_flags, add_number, resolve_args
from radixlm.tools.reports import check_writable, write_text

MIN_TOKENS = 64
MAX_CHARS_PER_TOKEN = 32  # only so much of the text is tokenised


def add_flags(parser: ArgumentParser) -> None:
    add_launch_flags(parser)
    parser.usage = f"{parser.prog} MODEL --text FILE --output FILE [flags]"
    parser.add_argument("--text", required=True, metavar="FILE", help="Plain text like that which the model will read.")
    parser.add_argument("--output", required=True, metavar="FILE", help="Where to write the channel config.")
    add_number(parser, "--num-tokens", 2048, "Read at most so many tokens of the text.", low=MIN_TOKENS)


def run(options: Namespace) -> None:
    args = resolve_args(options)
    check_writable(options.output)
    text = read_text(options.text)[: options.num_tokens * MAX_CHARS_PER_TOKEN]
    from radixlm.text.tokenizer import Tokenizer
    from radixlm.tools.channel_statistics import calibrate

    token_ids = next(Tokenizer(args).encode([text]))[: options.num_tokens]
    if len(token_ids) < MIN_TOKENS:
        raise StartupError(f"{options.text} has only {len(token_ids)} tokens; give a text of {MIN_TOKENS} or more")
    dense = replace(args, enable_double_sparsity=False, ds_channel_config_path=None)
    write_text(options.output, json.dumps(calibrate(dense, token_ids)) + "\n")
    print(f"Serve with --enable-double-sparsity --ds-channel-config-path {options.output}")
