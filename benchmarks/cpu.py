"""Compare radixlm with llama.cpp on this machine's CPU.

    pip install llama-cpp-python
    python benchmarks/cpu.py [--models HuggingFaceTB/SmolLM2-135M-Instruct] [--formats int8] [--rounds 3]

Each engine waits in a process of its own. A round times one workload on llama.cpp with flash attention, on radixlm,
and on llama.cpp without it, one right after the other, since a machine's speed drifts. Threads that wait for each
other lose far more than the time that another program takes from one of them, so a run is repeated if others used
over 5% of a core.

Rounds are appended to a results file; delete it to start afresh. The report shows each engine's median there, and the
better of llama.cpp's two. With `--rounds 0` it only reports.
"""

import argparse
import importlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path

import psutil
import workloads

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct"]
FORMATS = {"16-bit": "f16", "int8": "q8_0", "int4": "q4_0"}  # radixlm's, and llama.cpp's counterpart
FORMATS |= {"GGUF": "q4_k_m"}  # both engines load the same file
WORKLOADS = ["cpu-single", "cpu-batch", "cpu-prefill"]
OURS, FLASH, PLAIN = "radixlm", "llama.cpp with flash attention", "llama.cpp without"
MAX_OTHER_LOAD, NUM_ATTEMPTS = 0.05, 10


def serve(module, settings):
    """An engine's process. It says when it is warm, and then times each workload whose name and seed it reads."""
    engine = importlib.import_module(module).Engine(**json.loads(settings))
    workloads.warm_up(engine, workloads.uniform(random.Random(-1), 8, 32, 4))
    print("null", flush=True)
    for name, seed in map(json.loads, sys.stdin):
        unit, make = workloads.WORKLOADS[name]
        start, others = time.perf_counter(), count_other_seconds()
        figure = workloads.run(engine, unit, make(random.Random(seed)))
        load = (count_other_seconds() - others) / (time.perf_counter() - start)
        print(json.dumps([figure, load, psutil.Process().memory_info().rss]), flush=True)
    engine.shutdown()


def count_other_seconds():
    """The processor time of all other processes. Only differences mean anything."""
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system - time.process_time()


@contextmanager
def start_engine(module, **settings):
    """A function from a workload's name and a seed to tokens/s and resident bytes. Its log shows if it fails."""
    command = [sys.executable, __file__, "--serve", module, json.dumps(settings)]
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as child,
    ):

        def receive():
            if line := child.stdout.readline():
                return json.loads(line)
            log.seek(0)
            sys.exit(log.read())

        def measure(name, seed):
            for _ in range(NUM_ATTEMPTS):
                print(json.dumps([name, seed]), file=child.stdin, flush=True)
                figure, load, resident = receive()
                if load <= MAX_OTHER_LOAD:
                    return figure, resident
                print(f"  once more: other programs used {load:.0%} of a core", flush=True)
            sys.exit("this machine is too busy to measure; stop the other programs")

        receive()
        yield measure


@contextmanager
def start_engines(model, form, folder):
    gguf = str(folder / f"{Path(model).name}.{FORMATS[form]}.gguf")
    if not Path(gguf).exists():
        converter = Path(__file__).with_name("to_gguf.py")
        subprocess.run([sys.executable, converter, model, gguf, "--type", FORMATS[form]], check=True)
    ours = {"model_path": gguf if form == "GGUF" else model, "quantization": form if form.startswith("int") else None}
    engines = {
        FLASH: start_engine("llamacpp", model_path=gguf, flash_attention=True),
        OURS: start_engine("radixlm", device="cpu", **ours),
        PLAIN: start_engine("llamacpp", model_path=gguf, flash_attention=False),
    }
    with ExitStack() as stack:
        yield {name: stack.enter_context(engine) for name, engine in engines.items()}


def run_round(engines, workload, seed):
    return {name: measure(workload, seed) for name, measure in engines.items()}


def print_table(path):
    results = defaultdict(lambda: defaultdict(list))  # {(model, format): {workload: rounds}}
    for row in map(json.loads, path.read_text().splitlines()):
        results[row["model"], row["format"]][row["workload"]].append(row["figures"])

    def describe(rounds):
        ours, *theirs = (statistics.median(figures[name] for figures in rounds) for name in (OURS, FLASH, PLAIN))
        ratios = [figures[OURS] / max(figures[FLASH], figures[PLAIN]) for figures in rounds]
        return f"{ours:,.0f} / {max(theirs):,.0f} = **{ours / max(theirs):.2f}** ({min(ratios):.2f}-{max(ratios):.2f})"

    print("\nTokens/s, as radixlm / llama.cpp = ratio (its range over the rounds)\n")
    print(f"| Model | Weights | {' | '.join(f'`{name}`' for name in WORKLOADS)} |\n|---|---|--:|--:|--:|")
    for (model, form), rounds in results.items():
        cells = [describe(rounds[name]) if rounds[name] else "" for name in WORKLOADS]
        print(f"| {Path(model).name} | {form} against {FORMATS[form].upper()} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=MODELS, help="hub names or folders that to_gguf.py accepts")
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("build/cpu"), help="for GGUF files; needs 3 GB")
    parser.add_argument("--results", type=Path, default=Path("build/cpu.jsonl"))
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*args.serve)

    for folder in (args.folder, args.results.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with args.results.open("a") as file:
        for form, model in product(args.formats, args.models) if args.rounds else ():
            with start_engines(model, form, args.folder) as engines:
                for seed, workload in product(range(args.rounds), args.workloads):
                    results = run_round(engines, workload, seed)
                    cells = (f"| {name} {x:.1f} in {rss / 2**20:,.0f} MiB" for name, (x, rss) in results.items())
                    print(model, form, workload, *cells, flush=True)
                    figures = {name: x for name, (x, _) in results.items()}
                    row = {"model": model, "format": form, "workload": workload, "figures": figures}
                    print(json.dumps(row), file=file, flush=True)
    print_table(args.results)


if __name__ == "__main__":
    main()
