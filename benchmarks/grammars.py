"""What jump-forward gains and what grammars cost.

    python benchmarks/grammars.py [--model MODEL] [--counts 1,1,1,64]

The gain is in requests per second, for short prompts and the schema of the `json` workload. The cost is measured
without jumps, in two ways: the share of the run that the loop spends on the grammar, which a GPU can hide, and the
speed lost against replies of the same lengths with no grammar.
"""

import argparse
import contextlib
import random
import time
from unittest import mock

import workloads

import radixlm
from radixlm.engine.core import core
from radixlm.grammar import compiler
from radixlm.grammar.matcher import GrammarMatcher
from radixlm.kernels.cpu import CpuKernels

GRAMMAR_WORK = [(GrammarMatcher, "advance"), (core, "compute_step_masks"), (CpuKernels, "mask")]


def timed(function, seconds):
    def wrapper(*args):
        began = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - began)
        return result

    return wrapper


def measure(engine, prompts, sampling):
    """Seconds, and the length of each reply."""
    engine.flush_cache()
    began = time.perf_counter()
    results = engine.generate(input_ids=prompts, sampling_params=sampling)
    return time.perf_counter() - began, [result["meta_info"]["completion_tokens"] for result in results]


def report(engine, count):
    [(prompts, sampling)] = job = workloads.extraction(random.Random(0))
    prompts, sampling, seconds = [prompt[:8] for prompt in prompts[:count]], sampling[:count], []
    workloads.warm_up(engine, job)
    jumping, _ = measure(engine, prompts, sampling)
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(compiler, "GrammarMatcher", lambda *args, jumps: GrammarMatcher(*args, jumps=False))
        )
        for owner, name in GRAMMAR_WORK:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), seconds)))
        masked, lengths = measure(engine, prompts, sampling)
    free, _ = measure(engine, prompts, [workloads.exactly(length, workloads.GREEDY) for length in lengths])
    print(
        f"  {count} at once: {count / jumping:.2f} requests/s with jumps, {count / masked:.2f} without; "
        f"the grammar's share {sum(seconds) / masked:.1%}, speed lost {1 - free / masked:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--counts", default="1,1,1,64")
    args = parser.parse_args()
    with radixlm.Engine(model_path=args.model, constrained_json_disable_any_whitespace=True) as engine:
        for count in args.counts.split(","):
            report(engine, int(count))


if __name__ == "__main__":
    main()
