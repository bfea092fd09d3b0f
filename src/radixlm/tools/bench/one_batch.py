"""`radixlm bench one-batch`: times the model alone on a fixed batch, or prints its logits."""

from __future__ import annotations

import logging
import statistics
from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import TYPE_CHECKING

import numpy as np

from radixlm.errors import EngineError, StartupError
from radixlm.tools import flags, reports
from radixlm.tools.bench.shapes import Shape, add_shape_flags, list_shapes
from radixlm.tools.profile import announce
from radixlm.types import Profile, ProfileOptions

if TYPE_CHECKING:
    from radixlm.text.tokenizer import Tokenizer
    from radixlm.tools.bench.static_batch import StaticModel

logger = logging.getLogger(__name__)

PROMPTS = (
    "The capital city of France is",
    "The first five prime numbers are",
    "Today the sun is shining, and I would like to",
)
NUM_WARMUP_TOKENS = 4
NUM_TRACED_STEPS = 16
HEADINGS = {
    "batch_size": "batch",
    "input_len": "input",
    "output_len": "output",
    "prefill_latency": "prefill (s)",
    "prefill_throughput": "prefill (tok/s)",
    "median_decode_latency": "decode step (s)",
    "median_decode_throughput": "decode (tok/s)",
    "overall_throughput": "overall (tok/s)",
}


def add_flags(parser: ArgumentParser) -> None:
    add_shape_flags(parser)
    flags.add_switch(
        parser, "--profile", "Run each shape again, and record a trace of its prefill and of its decoding."
    )
    flags.add_switch(parser, "--correctness-test", "Instead, print the logits of a prefill in two parts, and the text.")
    flags.add_number(parser, "--cut-len", 4, "Tokens of the first part.")
    parser.add_argument("--graph-sql", help=SUPPRESS)


def run(options: Namespace) -> None:
    if options.graph_sql:
        raise StartupError("remove --graph-sql; `radixlm bench plot FILE` draws the results")
    args = flags.resolve_args(options, log_level="warning", max_running_requests=max(options.batch_size))
    if args.speculative_algorithm:
        raise StartupError("this times the model alone; for speculative decoding, use `radixlm bench one-batch-server`")
    reports.check_writable(options.result_filename)
    import torch

    from radixlm.text.tokenizer import Tokenizer
    from radixlm.tools.bench.static_batch import StaticModel

    with torch.inference_mode():
        if options.correctness_test:
            tokenizer = Tokenizer(args)
            _show_logits(StaticModel(args), tokenizer, options.cut_len, options.output_len[0])
        else:
            _time_shapes(StaticModel(args), options)


def _time_shapes(model: StaticModel, options: Namespace) -> None:
    from radixlm.tools.bench.static_batch import DoesNotFit

    results, shapes = [], list_shapes(options)
    for shape in shapes:
        prompts = np.random.default_rng(0).integers(min(model.vocab_size, 10_000), size=shape[:2]).tolist()
        try:
            list(model.run(prompts, min(shape.output_len, NUM_WARMUP_TOKENS)))
            results.append({"run_name": options.run_name, **shape._asdict(), **_time(model, prompts, shape)})
        except DoesNotFit as error:
            logger.warning("Skipped %d x (%d + %d): %s", *shape, error)
            continue
        reports.append_result(options.result_filename, results[-1])
        if options.profile:
            _trace(model, prompts, shape)
    if not results:
        raise EngineError("no shape fits")
    print(reports.table(results, HEADINGS))


def _time(model: StaticModel, prompts: list[list[int]], shape: Shape) -> reports.Result:
    prefill, decoding = 0.0, []
    with reports.progress(shape.batch_size * shape.output_len, "{} x ({} + {})".format(*shape)) as bar:
        for step in model.run(prompts, shape.output_len):
            if step.is_prefill:
                prefill += step.seconds
            else:
                decoding.append(step.seconds)
            bar.update(len(step.token_ids))
    median, total = statistics.median(decoding) if decoding else None, prefill + sum(decoding)
    return {
        "prefill_latency": prefill,
        "prefill_throughput": shape.batch_size * shape.input_len / prefill,
        "median_decode_latency": median,
        "median_decode_throughput": median and shape.batch_size / median,
        "total_latency": total,
        "overall_throughput": shape.batch_size * (shape.input_len + shape.output_len) / total,
    }


def _trace(model: StaticModel, prompts: list[list[int]], shape: Shape) -> None:
    model.profiler.start(ProfileOptions(num_steps=NUM_TRACED_STEPS, profile_by_stage=True))
    list(model.run(prompts, min(shape.output_len, NUM_TRACED_STEPS + 1)))
    model.profiler.stop()
    found = model.profiler.handle(Profile(0))
    print("{} x ({} + {})".format(*shape))
    announce(found.traces, found.failure)


def _show_logits(model: StaticModel, tokenizer: Tokenizer, cut: int, output_len: int) -> None:
    for text, ids in zip(PROMPTS, tokenizer.encode(PROMPTS), strict=True):
        if cut >= len(ids):
            raise StartupError(f"--cut-len must be less than the {len(ids)} tokens of {text!r}")
        runs = (ids[:cut], 1, None), (ids, 1, None), (ids, output_len, cut)
        steps = [list(model.run([prompt], count, cut=at, with_logits=True)) for prompt, count, at in runs]
        first, whole, final = (next(step.logits[0] for step in own if step.logits is not None) for own in steps)
        output = [token for step in steps[-1] for token in step.token_ids]
        print(f"input_ids: {ids}")
        print(f"prefill logits (first half): {np.array2string(first.numpy(), precision=4, threshold=6)}")
        print(f"prefill logits (final): {np.array2string(final.numpy(), precision=4, threshold=6)}")
        print(f"largest difference from a prefill in one part: {float((final - whole).abs().max()):.3g}")
        print(f"text: {reports.printable(tokenizer.decode(ids + output, skip_special_tokens=True))}\n")
