"""Routing by prefix against round robin on a load of shared prefixes, and what the death of a replica costs.

    python benchmarks/replicas.py CHECKPOINT [--dp-size 2] [--only routing] [--set device=cuda:0]

Each replica's pool holds a little more than its share of the prefixes, as on a server that has more of them than one
device can keep. `same` compares with a single process, and fails unless tokens are equal and logprobs within 1e-3.
"""

import argparse
import asyncio
import random
import time
from collections import Counter

import psutil
from workloads import setting

from radixlm import Engine
from radixlm.errors import EngineError

TOKEN_IDS = range(10, 250)
QUESTION_TOKENS = 8


def make_prompts(args: argparse.Namespace) -> list[list[int]]:
    rng = random.Random(0)
    prefixes = [rng.choices(TOKEN_IDS, k=args.prefix_tokens) for _ in range(args.groups)]
    prompts = [prefix + rng.choices(TOKEN_IDS, k=QUESTION_TOKENS) for prefix in prefixes * args.per_group]
    rng.shuffle(prompts)
    return prompts


def start(args: argparse.Namespace, **settings: object) -> Engine:
    own = (QUESTION_TOKENS + args.new_tokens) * args.per_group
    pool = int(1.25 * args.groups / args.dp_size * (args.prefix_tokens + own))
    settings = {"dp_size": args.dp_size, "max_total_tokens": pool, **dict(args.set), **settings}
    return Engine(model_path=args.checkpoint, **settings)


def greedy(count: int) -> dict:
    return {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}


async def measure_routing(engine: Engine, args: argparse.Namespace) -> None:
    prompts, room = make_prompts(args), asyncio.Semaphore(args.concurrency)

    async def ask(prompt: list[int]) -> int:
        async with room:
            result = await engine.async_generate(input_ids=prompt, sampling_params=greedy(args.new_tokens))
            return result["meta_info"]["cached_tokens"]

    engine.generate(input_ids=[[1, 2]] * args.dp_size, sampling_params=greedy(2))
    began = time.perf_counter()
    num_cached = sum(await asyncio.gather(*map(ask, prompts)))
    seconds, num_tokens = time.perf_counter() - began, sum(map(len, prompts))
    best = (len(prompts) - args.groups) * args.prefix_tokens / num_tokens
    method = engine.server_args.load_balance_method
    print(f"{method}: hit rate {num_cached / num_tokens:.1%} of {best:.1%}, {len(prompts) / seconds:.2f} requests/s")


async def measure_loss(engine: Engine, args: argparse.Namespace) -> None:
    """Half of the requests stream. A replica is killed when each of those has its first token."""
    prompts, outcomes, started = make_prompts(args)[: 8 * args.dp_size], Counter(), asyncio.Semaphore(0)

    async def ask(prompt: list[int], stream: bool) -> None:
        try:
            reply = await engine.async_generate(input_ids=prompt[:32], sampling_params=greedy(32), stream=stream)
            if stream:
                await anext(reply)
                started.release()
                reply = [each async for each in reply][-1]
            outcome = "complete" if len(reply["output_ids"]) == 32 else "cut short in silence"
        except EngineError as error:
            outcome = f"error {error.status_code}"
        outcomes["streaming" if stream else "whole", outcome] += 1

    def count_replicas() -> int:
        return len(engine.get_server_info()["internal_states"])

    victim = next(child for child in psutil.Process().children() if "radixlm.engine.core" in child.cmdline())
    asking = asyncio.gather(*(ask(prompt, index % 4 < 2) for index, prompt in enumerate(prompts)))
    for _ in range(len(prompts) // 2):
        await started.acquire()
    victim.kill()
    began = time.perf_counter()
    await asking
    while count_replicas() < args.dp_size:
        await asyncio.sleep(0.1)
    print(f"a replica killed under {len(prompts)} requests; back in {time.perf_counter() - began:.1f} s")
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"  {kind}: {count} {outcome}")


def compare(engine: Engine, args: argparse.Namespace) -> None:
    call = {"input_ids": [prompt[:48] for prompt in make_prompts(args)[:8]], "sampling_params": greedy(16)}
    with start(args, dp_size=1, use_ray=False) as single:
        pairs = list(zip(*(each.generate(**call, return_logprob=True) for each in (engine, single)), strict=True))
    num_equal = sum(ours["output_ids"] == theirs["output_ids"] for ours, theirs in pairs)
    entries = (zip(*(each["meta_info"]["output_token_logprobs"] for each in pair), strict=True) for pair in pairs)
    gap = max(abs(ours[0] - theirs[0]) for both in entries for ours, theirs in both)
    print(f"{num_equal} of {len(pairs)} outputs equal a single process's; logprobs differ by at most {gap:.1e}")
    if num_equal < len(pairs) or gap > 1e-3:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--only", nargs="+", choices=("routing", "loss", "same"), default=("routing", "loss"))
    sizes = {"dp-size": 2, "groups": 8, "per-group": 8, "prefix-tokens": 192, "new-tokens": 4, "concurrency": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="NAME=VALUE")
    args = parser.parse_args()
    if "routing" in args.only:
        with start(args, load_balance_method="round_robin") as engine:
            asyncio.run(measure_routing(engine, args))
    with start(args) as engine:
        if "routing" in args.only:
            asyncio.run(measure_routing(engine, args))
        if "loss" in args.only:
            asyncio.run(measure_loss(engine, args))
        if "same" in args.only:
            compare(engine, args)


if __name__ == "__main__":
    main()
