#!/usr/bin/env python3
"""Time the standard workloads on any engine that offers SGLang's `Engine` interface.

    python workloads.py radixlm CHECKPOINT [--only single,mixed] [--set KEY=VALUE ...] [--out FILE]

A figure is wall time around one `generate` call for each turn, from a flushed prefix cache, after a warm-up.
`--only` takes shell patterns, so `batch-*` and `context-*` are sweeps.
"""

import argparse
import fnmatch
import importlib
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

Job = list[tuple[list[list[int]], list[dict[str, Any]]]]  # for each turn, what it adds to the prompts, and the sampling
GREEDY = {"temperature": 0.0}
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
FIELDS = ["customer", "region", "channel", "product", "warranty", "payment", "delivery", "priority"]
SCHEMA = {
    "type": "object",
    "properties": {
        **{f"{f}_status": {"enum": ["pending", "approved", "rejected"]} for f in FIELDS},
        **{f"{f}_note": {"type": "string", "pattern": "^[a-z ]{24}$"} for f in FIELDS},
    },
    "required": [f"{f}_{part}" for part in ("status", "note") for f in FIELDS],
    "additionalProperties": False,
}


def tokens(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(256, 30_000) for _ in range(count)]


def exactly(count: int, sampling: dict[str, Any]) -> dict[str, Any]:
    return {**sampling, "max_new_tokens": count, "ignore_eos": True}


def uniform(rng: random.Random, requests: int, prompt: int, output: int) -> Job:
    return [([tokens(rng, prompt) for _ in range(requests)], [exactly(output, GREEDY)] * requests)]


def mixed(rng: random.Random, sampling: dict[str, Any]) -> Job:
    prompts = [tokens(rng, rng.randint(100, 1024)) for _ in range(256)]
    return [(prompts, [exactly(rng.randint(100, 1024), sampling) for _ in prompts])]


def shared_prefix(rng: random.Random) -> Job:
    documents = [tokens(rng, 4096) for _ in range(4)]
    prompts = [documents[i % 4] + tokens(rng, 64) for i in range(256)]
    return [(prompts, [exactly(128, GREEDY)] * 256)]


def extraction(rng: random.Random) -> Job:
    sampling = {**GREEDY, "max_new_tokens": 1024, "json_schema": json.dumps(SCHEMA)}
    return [([tokens(rng, 256) for _ in range(64)], [sampling] * 64)]


def conversations(rng: random.Random) -> Job:
    system = tokens(rng, 1024)
    turns = [[system + tokens(rng, rng.randint(1000, 5000)) for _ in range(24)]]
    turns += [[tokens(rng, rng.randint(200, 600)) for _ in range(24)] for _ in range(5)]
    return [(added, [exactly(rng.randint(32, 96), SAMPLED) for _ in added]) for added in turns]


# name: (what is counted, how the requests are made)
WORKLOADS: dict[str, tuple[str, Callable[[random.Random], Job]]] = {
    "single": ("output tokens", lambda rng: uniform(rng, 1, 128, 512)),
    "batch32": ("output tokens", lambda rng: uniform(rng, 32, 1024, 256)),
    "prefill": ("prompt tokens", lambda rng: uniform(rng, 16, 4096, 1)),
    "mixed": ("output tokens", lambda rng: mixed(rng, GREEDY)),
    "sampled": ("output tokens", lambda rng: mixed(rng, SAMPLED)),
    "prefix": ("output tokens", shared_prefix),
    "json": ("requests", extraction),
    "multi-turn": ("output tokens", conversations),
    "cpu-single": ("output tokens", lambda rng: uniform(rng, 1, 32, 256)),
    "cpu-batch": ("output tokens", lambda rng: uniform(rng, 16, 32, 128)),
    "cpu-prefill": ("prompt tokens", lambda rng: uniform(rng, 4, 512, 1)),
}
STANDARD = [name for name in WORKLOADS if not name.startswith("cpu")]
for size in (2**power for power in range(10)):
    WORKLOADS[f"batch-{size}"] = ("output tokens", partial(uniform, requests=size, prompt=256, output=256))
for size in (1000, 4000, 16_000, 32_000, 100_000):
    WORKLOADS[f"context-{size}"] = ("output tokens", partial(uniform, requests=1, prompt=size, output=256))


def run(engine: Any, unit: str, job: Job) -> float:
    engine.flush_cache()
    histories: list[list[int]] = [[] for _ in job[0][0]]
    seconds = count = 0.0
    for added, sampling in job:
        prompts = [history + new for history, new in zip(histories, added, strict=True)]
        start = time.perf_counter()
        results = engine.generate(input_ids=prompts, sampling_params=sampling)
        seconds += time.perf_counter() - start
        produced = [result["meta_info"]["completion_tokens"] for result in results]
        if unit == "requests":
            assert all(list(json.loads(result["text"])) == SCHEMA["required"] for result in results)
        else:
            assert produced == [params["max_new_tokens"] for params in sampling]
        count += {"output tokens": sum(produced), "prompt tokens": sum(map(len, prompts)), "requests": len(added)}[unit]
        histories = [prompt + result["output_ids"] for prompt, result in zip(prompts, results, strict=True)]
    return count / seconds


def warm_up(engine: Any, job: Job) -> None:
    prompts, sampling = job[0]
    engine.generate(input_ids=prompts[:8], sampling_params=[{**s, "max_new_tokens": 4} for s in sampling[:8]])


def setting(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    try:
        return key, json.loads(value)
    except json.JSONDecodeError:
        return key, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("engine", help="the module that has Engine: radixlm, sglang or llamacpp")
    parser.add_argument("checkpoint")
    parser.add_argument("--only", default=",".join(STANDARD))
    parser.add_argument("--set", type=setting, action="append", default=[], help="an Engine argument")
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--out", help="append the figures to this JSON Lines file")
    args = parser.parse_args()

    patterns = filter(None, args.only.split(","))
    names = [name for each in patterns for name in fnmatch.filter(WORKLOADS, each) or parser.error(f"no {each}")]
    settings = {"constrained_json_disable_any_whitespace": True}
    if args.engine == "sglang":
        settings |= {"attention_backend": "flashinfer", "log_level": "error"}
    settings |= dict(args.set)

    start = time.perf_counter()
    engine = importlib.import_module(args.engine).Engine(model_path=args.checkpoint, **settings)
    engine.generate(input_ids=[300, 301, 302], sampling_params=exactly(2, GREEDY))
    figures = {"start-up seconds": time.perf_counter() - start}
    print(f"{args.engine} {args.checkpoint} start-up {figures['start-up seconds']:.1f} s", flush=True)
    if hasattr(engine, "get_server_info"):
        figures["pool tokens"] = engine.get_server_info()["max_total_num_tokens"]
    try:
        for name in names:
            unit, make = WORKLOADS[name]
            warm_up(engine, make(random.Random(-1)))
            figures[name] = statistics.median(run(engine, unit, make(random.Random(i))) for i in range(args.repeat))
            print(f"  {name:12} {figures[name]:10.1f} {unit}/s", flush=True)
    finally:
        if args.out:
            with open(args.out, "a") as file:
                print(json.dumps({**vars(args), "figures": figures}), file=file)
        engine.shutdown()


if __name__ == "__main__":
    main()
