"""Times decoding steps at long contexts, over a KV cache of random values instead of a prefill.

    python benchmarks/long_context.py CHECKPOINT [--batch 1,8] [--context 4000,100000] [--prefill 8192] [--kernels 12]
        [--set KEY=VALUE ...]

The weights are random, so `make_checkpoint.py --no-weights` will do, and double sparsity gets a made-up channel config.
Pages are shuffled, and random index keys scatter a selection evenly over its context, which is the worst case for
reading it. A step includes the output head and the sampler, and two are in flight, as in the engine. `--prefill` also
times one chunk of so many tokens at the end of each context. `--kernels` lists where the time goes.
"""

import argparse
import json
import statistics
import time
from array import array
from itertools import pairwise
from tempfile import NamedTemporaryFile

import numpy as np
import torch
import workloads
from breakdown import charge_kernels
from transformers import AutoConfig

from radixlm.config import ServerArgs
from radixlm.models.registry import open_model
from radixlm.plan import Admission, PageWrite, Plan, Span
from radixlm.types import Request, Sampling
from radixlm.worker.startup import build_worker

NUM_STEPS = 24


def start(checkpoint, batch, context, chunk, settings):
    """A worker whose pools hold `batch` sequences of `context` tokens, and are full of random values."""
    context += NUM_STEPS + 1
    settings = {
        "load_format": "dummy",
        "max_running_requests": batch,
        "max_total_tokens": batch * (context + 256),
        "chunked_prefill_size": chunk or 16,
        "disable_auto_speculation": True,
    } | settings
    with NamedTemporaryFile("w", suffix=".json") as channels:
        if settings.get("enable_double_sparsity"):
            config = AutoConfig.from_pretrained(checkpoint)
            order = [list(range(config.head_dim))] * config.num_key_value_heads
            json.dump({f"model.layers.{n}.self_attn.qk_proj": order for n in range(config.num_hidden_layers)}, channels)
            channels.flush()
            settings["ds_channel_config_path"] = channels.name
        args = ServerArgs(model_path=str(checkpoint), **settings)
        setup = build_worker(args, open_model(args))
    for pool in setup.worker.pools:
        for layer in pool:
            layer.copy_(torch.randn(layer.shape, dtype=setup.dtype, device=setup.device))
    return setup


def admit(setup, batch, context):
    """A plan without spans that gives each slot a prompt and pages. Only a window's pool may be too small for all."""
    rng, num_pages = np.random.default_rng(0), -(-(context + NUM_STEPS) // setup.worker.sizes.page_size)
    prompts = [array("i", rng.integers(1000, size=context, dtype=np.int32).tobytes()) for _ in range(batch)]
    admissions = [Admission(slot, Request("", own, Sampling(temperature=1)), own) for slot, own in enumerate(prompts)]
    writes = []
    for index, group in enumerate(setup.groups):
        if not group.is_recurrent:
            assert group.window or group.num_pages >= batch * num_pages, "the KV cache does not fit"
            pages = np.resize(rng.permutation(group.num_pages), (batch, num_pages))
            writes += [PageWrite(index, slot, 0, own) for slot, own in enumerate(pages.tolist())]
    return Plan(admissions, writes, [], [])


def run(worker, plans):
    """When each step ended."""
    ends, previous = [], None
    for plan in [*plans, None]:
        launched = plan and worker.forward(plan)
        if previous:
            assert min(previous.wait().token_ids.values(), default=0) >= 0, "the logits are not finite"
            ends.append(time.perf_counter())
        previous = plan and worker.sample(launched)
    return ends


def measure(worker, name, first, plans, num_kernels):
    """`first` is not timed."""
    ends = run(worker, [first, *plans])
    print(f"{name}: {statistics.median(b - a for a, b in pairwise(ends)) * 1e3:.3f} ms", flush=True)
    if num_kernels:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            run(worker, plans[-4:])
        (charged, calls), count = charge_kernels(profiler), len(plans[-4:])
        for kernel, nanoseconds in charged.most_common(num_kernels):
            print(f"  {kernel:44} {nanoseconds / count / 1e3:9.1f} us in {calls[kernel] / count:4.0f} launches")


def measure_decoding(setup, batch, context, num_kernels=0):
    steps = [[Span(slot, context - 1 + step, 1, 1) for slot in range(batch)] for step in range(NUM_STEPS)]
    first, plans = admit(setup, batch, context)._replace(spans=steps[0]), [Plan([], [], own, []) for own in steps[1:]]
    measure(setup.worker, f"decode {batch} x {context}", first, plans, num_kernels)


def measure_prefill(setup, chunk, context, num_kernels=0):
    """The chunk stops short of the prompt's last token, so that it can be repeated."""
    spans = [Span(0, max(context - chunk, 0), min(chunk, context), 0)]
    first, plans = admit(setup, 1, context + 1)._replace(spans=spans), [Plan([], [], spans, [])] * 2
    measure(setup.worker, f"prefill {spans[0].length} tokens up to {context}", first, plans, num_kernels)


def main():
    def numbers(text):
        return [int(word) for word in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--batch", type=numbers, default=[1, 8])
    parser.add_argument("--context", type=numbers, default=[4000, 100_000])
    parser.add_argument("--prefill", type=int, default=0)
    parser.add_argument("--kernels", type=int, default=0)
    parser.add_argument("--set", type=workloads.setting, action="append", default=[], help="an Engine argument")
    args = parser.parse_args()
    with torch.inference_mode():
        setup = start(args.checkpoint, max(args.batch), max(args.context), args.prefill, dict(args.set))
        for context in args.context:
            for batch in args.batch:
                measure_decoding(setup, batch, context, args.kernels)
            if args.prefill:
                measure_prefill(setup, args.prefill, context, args.kernels)


if __name__ == "__main__":
    main()
