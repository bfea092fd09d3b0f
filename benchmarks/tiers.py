"""Times a long prompt's first token when it is computed, cached on the device, and restored from the host.

The device's pool holds one such prompt and a half, so two others push it out. With --disk FOLDER it instead
restarts the engine, drops the files from the system's page cache, and times the prompts from there. For example:

    python benchmarks/tiers.py --model Qwen/Qwen3-8B --load-format dummy
    python benchmarks/tiers.py --model HuggingFaceTB/SmolLM2-135M-Instruct --num-tokens 1024
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from radixlm import Engine


def ask(engine, prompt):
    time.sleep(0.1)  # lets the previous request's copies end
    began, used = time.perf_counter(), time.process_time()
    reply = engine.generate(input_ids=prompt, sampling_params={"max_new_tokens": 1, "temperature": 0})
    times = 1000 * (time.perf_counter() - began), 1000 * (time.process_time() - used)
    return *times, reply["meta_info"]["cached_tokens"], reply["output_ids"]


def time_host(settings, prompts, num_rounds):
    runs = {"computed": [], "on the device": [], "from the host": []}
    with Engine(**settings) as engine:
        for _ in range(num_rounds):
            assert engine.flush_cache().success
            for prompt in prompts:
                runs["computed"].append(ask(engine, prompt))
                runs["on the device"].append(ask(engine, prompt))
            runs["from the host"] += [ask(engine, prompt) for prompt in prompts]
        return runs, engine.get_server_info()


def time_disk(settings, prompts, parent):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        settings = settings | {"hicache_storage_backend": "file", "hicache_storage_dir": folder}
        with Engine(**settings) as engine:
            runs = {"computed": [ask(engine, prompt) for prompt in prompts]}
        for path in Path(folder).glob("**/*.kv"):
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with Engine(**settings) as engine:
            return runs | {"from disk": [ask(engine, prompt) for prompt in prompts]}, engine.get_server_info()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--num-tokens", type=int, default=8192, help="of the prefix; the prompt has one more")
    parser.add_argument("--num-rounds", type=int, default=3, help="of three prompts each, or with --disk of one")
    parser.add_argument("--disk", metavar="FOLDER", help="where to put a temporary disk tier")
    args, rng = parser.parse_args(), random.Random(0)
    firsts = range(args.num_rounds if args.disk else 3)
    prompts = [[first, *rng.choices(range(256), k=args.num_tokens)] for first in firsts]
    settings = {"max_total_tokens": args.num_tokens * 3 // 2, "hicache_ratio": 2.5, "max_running_requests": 8}
    settings |= {"load_format": args.load_format, "skip_tokenizer_init": True, "enable_hierarchical_cache": True}
    settings |= {"model_path": args.model, "context_length": args.num_tokens + 2}
    runs, info = time_disk(settings, prompts, args.disk) if args.disk else time_host(settings, prompts, args.num_rounds)

    print(f"{args.model} on {info['device']} in {info['dtype']}, a prefix of {args.num_tokens} tokens")
    medians = []
    for name, results in runs.items():
        times, cpu_times, cached, _ = zip(*results, strict=True)
        medians.append(statistics.median(times))
        spread = f"{min(times):.1f} to {max(times):.1f}; {statistics.median(cpu_times):.1f} ms of CPU time"
        print(f"{name:>14}: {medians[-1]:.1f} ms ({spread}), {min(cached)} cached")
    *_, (name, before), (_, restored) = runs.items()
    num_same = sum(a[-1] == b[-1] for a, b in zip(before, restored, strict=True))
    print(f"restoring is {medians[0] / medians[-1]:.1f} times as fast as computing")
    print(f"{num_same} of {len(restored)} tokens are the same as when the prefix is {name}")


if __name__ == "__main__":
    main()
