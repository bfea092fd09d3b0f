"""The flags that `bench one-batch` and `bench one-batch-server` share."""

from argparse import ArgumentParser, Namespace
from itertools import product
from typing import NamedTuple

from radixlm.tools import flags


class Shape(NamedTuple):
    batch_size: int
    input_len: int
    output_len: int


def add_shape_flags(parser: ArgumentParser) -> None:
    flags.add_launch_flags(parser)
    flags.add_number(
        parser, "--batch-size", [1], "Sequences in the batch. Several sizes and lengths run in every combination."
    )
    flags.add_number(parser, "--input-len", [1024], "Tokens of each prompt.")
    flags.add_number(parser, "--output-len", [16], "Tokens of each output.")
    parser.add_argument("--run-name", default="default", metavar="NAME", help="Tells runs apart in a result file.")
    lines = "Append each shape's result here, as JSON. Default: result.jsonl."
    parser.add_argument("--result-filename", default="result.jsonl", metavar="FILE", help=lines)


def list_shapes(options: Namespace) -> list[Shape]:
    return [Shape(*sizes) for sizes in product(options.batch_size, options.input_len, options.output_len)]
