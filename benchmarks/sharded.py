"""Predicts the step time of Llama-3.1-70B on 8 cards, from one card.

    python benchmarks/sharded.py [--ranks 8] [--latency-us 20] [--gigabytes-per-second 370]

It times rank 0's kernels for all 80 layers, which take turns between two sets of random weights, with collectives that
send nothing. It notes the size of each message, and adds what the messages would cost on a ring with the given links.
Rank 0's planning and sampling, and any waiting for the slowest rank, are left out.
"""

import argparse
import json
import time
from dataclasses import replace

import numpy as np
import torch
from transformers import LlamaConfig

from radixlm.config import ServerArgs
from radixlm.distributed import ModelSharding
from radixlm.hardware import choose_device
from radixlm.kernels import choose_kernels
from radixlm.kernels.operands import Layout
from radixlm.kernels.transfer import Fence
from radixlm.model_loader.loader import load_weights
from radixlm.model_runner.cpu_replay import accelerate
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.model_runner.slot_tables import create_tables
from radixlm.models import llama

SHAPE = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
SHAPE |= {"num_hidden_layers": 80, "vocab_size": 128256, "max_position_embeddings": 8192}
PAGE_SIZE = 16


class FakeGroup:
    """Stands in for a group, and for its communicators. `sent` has the bytes that each collective moves over a link."""

    rank = 0

    def __init__(self, args):
        self.args, self.size, self.sent = args, args.num_ranks, []

    def all_gather_values(self, value, kind):
        return [value]

    def create_communicator(self, ranks, device, uses_nccl):
        return self

    def all_reduce(self, x):
        self.sent.append(2 * (self.size - 1) / self.size * x.nbytes)

    def all_gather(self, x):
        self.sent.append((self.size - 1) * x.nbytes)
        return [x] * self.size


def build(args, shape, num_slots, context):
    device, group = choose_device(args), FakeGroup(args)
    model, sharding = llama.llama(LlamaConfig(**shape | {"num_hidden_layers": 2})), ModelSharding(group)
    names = sharding.shard(model, llama.NAMES)
    kernels = sharding.connect(choose_kernels(device, torch.bfloat16, args))
    load_weights(model, names, kernels, args)
    sharding.add_collectives()
    model.blocks = [replace(model.blocks[layer % 2]) for layer in range(shape["num_hidden_layers"])]

    tables = create_tables(num_slots, context, 1, PAGE_SIZE, device)
    tables.num_tokens.fill_(context)
    tables.pages.copy_(torch.arange(tables.pages.numel()).view_as(tables.pages))
    runner = ModelRunner(model, kernels, tables, context)
    runner.allocate_pools([tables.pages.numel()], PAGE_SIZE)
    for pool in runner.pools[0]:
        pool.zero_()
    return runner, group


def lay_out(num_spans, start, length):
    slots = np.arange(num_spans, dtype=np.int32)
    return Layout(slots, np.full_like(slots, start), np.full_like(slots, length), slots * length, [], None)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--latency-us", type=float, default=20, help="of any collective; assumed, for NVLink")
    parser.add_argument("--gigabytes-per-second", type=float, default=370, help="a card's, each way; assumed too")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--prompts", type=int, default=8, help="of that length, in the step that is not decoding")
    parser.add_argument("--shape", type=json.loads, default={}, help="a JSON object of other sizes for the model")
    options = parser.parse_args()
    args = ServerArgs(model_path="none", load_format="dummy", tp_size=options.ranks)
    runner, group = build(args, SHAPE | options.shape, max(*options.batches, options.prompts), options.context)
    kernels = runner.kernels

    decoding = {f"decode {n}": lay_out(n, options.context - 1, 1) for n in sorted(options.batches, reverse=True)}
    layouts = decoding | {f"prefill {options.prompts * options.context}": lay_out(options.prompts, 0, options.context)}

    def step(execute, layout):
        runner.model.logits(kernels, execute(layout)[: len(layout.slots)])

    kernels.prepare(lambda: [step(runner, layout) for layout in layouts.values()])
    replay = accelerate(runner, list(decoding.values()))
    name = torch.cuda.get_device_name(kernels.device) if kernels.device.type == "cuda" else "CPU"
    print(f"Rank 0 of {options.ranks} on {name}, in bfloat16, with contexts of {options.context} tokens")
    print(f"Assumed links: {options.latency_us:g} us a collective, and {options.gigabytes_per_second:g} GB/s on a ring")
    print(f"{'step':14}{'kernels ms':>11}{'us/layer':>10}{'messages':>10}{'MB sent':>10}{'links ms':>10}{'step ms':>9}")
    for label, layout in layouts.items():
        group.sent.clear()
        step(runner, layout)
        sent, count = group.sent[:], 20 if label in decoding else 3
        step(replay, layout)
        Fence(kernels.device).wait()
        began = time.perf_counter()
        for _ in range(count):
            step(replay, layout)
        Fence(kernels.device).wait()
        measured = (time.perf_counter() - began) / count * 1e3
        links = len(sent) * options.latency_us / 1e3 + sum(sent) / options.gigabytes_per_second / 1e6
        each = measured / len(runner.model.blocks) * 1e3
        traffic = f"{len(sent):10}{sum(sent) / 1e6:10.1f}{links:10.2f}"
        print(f"{label:14}{measured:11.2f}{each:10.1f}{traffic}{measured + links:9.2f}")


if __name__ == "__main__":
    main()
