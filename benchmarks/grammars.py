"""What jump-forward gains and what grammars cost, for a trained model on the CPU.

    python benchmarks/grammars.py [--model MODEL]

The gain is in requests per second, for short prompts and the schema of the `json` workload. The cost is the share of
a run without jumps that the loop spends on the grammar.
"""

import argparse
import random
import time
from unittest import mock

import workloads

import radixlm
from radixlm.engine.loop import Loop
from radixlm.grammar.guide import Guide
from radixlm.kernels.cpu import CpuKernels

GRAMMAR_WORK = [(Guide, "advance"), (Loop, "_compute_masks"), (CpuKernels, "mask")]


def timed(function, seconds):
    def wrapper(*args):
        began = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - began)
        return result

    return wrapper


def measure(engine, count, seconds):
    prompts, sampling = workloads.extraction(random.Random(0))
    job = [prompt[:8] for prompt in prompts[:count]], sampling[:count]
    workloads.warm_up(engine, job)
    seconds.clear()
    rate = workloads.run(engine, "requests", job)
    return rate, sum(seconds) * rate / count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    settings = {"model_path": parser.parse_args().model, "constrained_json_disable_any_whitespace": True}
    seconds = []
    for owner, name in GRAMMAR_WORK:
        mock.patch.object(owner, name, timed(getattr(owner, name), seconds)).start()
    settings |= {"device": "cpu", "max_total_tokens": 65536}  # two engines share the memory
    with radixlm.Engine(**settings) as jumping, radixlm.Engine(**settings, disable_jump_forward=True) as plain:
        for count in (1, 1, 1, 64):
            (on, _), (off, share) = measure(jumping, count, seconds), measure(plain, count, seconds)
            print(f"{count} at once: {on:.2f} requests/s with jumps, {off:.2f} without, of which grammar {share:.1%}")


if __name__ == "__main__":
    main()
