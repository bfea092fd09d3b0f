"""Send one prompt many times under random load, and count the distinct lists of logprobs that come back.

    python benchmarks/determinism.py CHECKPOINT [--trials 200] [--set load_format=dummy]

It runs with and without --enable-deterministic-inference, in two processes at once, and fails unless the flag gives
one list. A trial finds none, some or all of the prompt in the cache. Its batch mates take a random share of each
step's tokens, which moves the cuts between its chunks, and the pool is small enough for retractions.
"""

import argparse
import multiprocessing
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from workloads import setting

TOKEN_IDS = range(10, 250)


def count_answers(args: argparse.Namespace, is_deterministic: bool) -> int:
    from radixlm import Engine

    rng, length = random.Random(0), args.prompt_tokens
    prompt = rng.choices(TOKEN_IDS, k=length)
    sampling = {"temperature": 0, "max_new_tokens": args.new_tokens, "ignore_eos": True}
    settings = {"max_running_requests": 32, "chunked_prefill_size": length * 2 // 3, "schedule_conservativeness": 0}
    settings |= {"max_total_tokens": 8 * length, "enable_deterministic_inference": is_deterministic, **dict(args.set)}
    facts: list[dict] = []
    with Engine(model_path=args.checkpoint, **settings) as engine:
        began = time.perf_counter()
        while len(facts) < args.trials:
            count = min(rng.randint(1, 16), args.trials - len(facts)) if facts else 1
            salts = [f"trial {len(facts) + index}" for index in range(count)]  # each has a cache of its own
            if warm := [salt for salt in salts if facts and rng.random() < 0.7]:
                prefixes = [prompt[: rng.randint(1, length * 5 // 4)] for _ in warm]
                engine.generate(input_ids=prefixes, sampling_params={"max_new_tokens": 1}, cache_salt=warm)
            batch = [(prompt, sampling, salt) for salt in salts]
            for _ in range(rng.randint(0, 20) if facts else 0):
                other = {"max_new_tokens": rng.randint(1, 2 * args.new_tokens), "ignore_eos": True}
                batch.append((rng.choices(TOKEN_IDS, k=rng.randint(1, length // 3)), other, "mates"))
            rng.shuffle(batch)
            prompts, samplings, keys = map(list, zip(*batch, strict=True))
            results = engine.generate(
                input_ids=prompts, sampling_params=samplings, cache_salt=keys, return_logprob=True, top_logprobs_num=2
            )
            facts += [result["meta_info"] for result, key in zip(results, keys, strict=True) if key != "mates"]
        seconds = time.perf_counter() - began

    answers = {repr((fact["output_token_logprobs"], fact["output_top_logprobs"])) for fact in facts}
    print(
        f"{'with' if is_deterministic else 'without'} the flag: {len(answers)} distinct in {len(facts)} trials, with "
        f"{len({fact['cached_tokens'] for fact in facts})} lengths of cache hit and "
        f"{sum(fact['num_retractions'] for fact in facts)} retractions, in {seconds:.1f} s",
        flush=True,
    )
    return len(answers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--prompt-tokens", type=int, default=740)
    parser.add_argument("--new-tokens", type=int, default=40)
    parser.add_argument("--set", type=setting, action="append", default=[], help="an Engine argument")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        num_with, _ = processes.map(partial(count_answers, parser.parse_args()), (True, False))
    sys.exit(num_with != 1)
