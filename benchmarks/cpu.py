"""Compare radixlm with llama.cpp on this machine's CPU.

    pip install llama-cpp-python gguf
    python benchmarks/cpu.py [--models HuggingFaceTB/SmolLM2-135M-Instruct] [--formats int8] [--rounds 3]

A round runs llama.cpp with flash attention, then radixlm, then llama.cpp without it, each in a new process. Figures
are appended to a results file; delete it to start afresh. The report shows the median of each engine's figures there,
and the better of llama.cpp's two. With `--rounds 0` it only reports.

Threads that wait for each other lose far more than the time that another program takes from one of them. So a run is
repeated if other programs used over 5% of a core meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

import psutil

HERE = Path(__file__).parent
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
FORMATS = {"16-bit": "f16", "int8": "q8_0", "int4": "q4_0"}  # radixlm's, and llama.cpp's counterpart
WORKLOADS = ["cpu-single", "cpu-batch", "cpu-prefill"]
OURS, FLASH, PLAIN = "radixlm", "llama.cpp with flash attention", "llama.cpp without flash attention"
MAX_OTHER_LOAD, NUM_ATTEMPTS = 0.05, 5


def run_quietly(*command):
    """llama.cpp logs every tensor, so a command's log is shown only if it fails."""
    result = subprocess.run([sys.executable, *command], stderr=subprocess.PIPE, text=True, errors="replace")
    if result.returncode:
        sys.exit(result.stderr)


def count_other_seconds():
    """Processor time of all programs but this one and its finished children. Only differences mean anything."""
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system - sum(os.times()[:4])


def run_once(engine, checkpoint, settings):
    start, others = time.perf_counter(), count_other_seconds()
    with tempfile.NamedTemporaryFile("r") as out:
        options = ["--only", ",".join(WORKLOADS), "--out", out.name, *(f"--set={setting}" for setting in settings)]
        run_quietly(HERE / "workloads.py", engine, checkpoint, *options)
        load = (count_other_seconds() - others) / (time.perf_counter() - start)
        return json.load(out)["figures"] | {"other load": load}


def run_workloads(engine, checkpoint, *settings):
    for _ in range(NUM_ATTEMPTS):
        figures = run_once(engine, checkpoint, settings)
        if figures["other load"] <= MAX_OTHER_LOAD:
            return figures
        print(f"  discarded: other programs used {figures['other load']:.0%} of a core", flush=True)
    sys.exit("this machine is too busy to measure; stop the other programs")


def run_round(model, form, folder):
    gguf = folder / f"{Path(model).name}.{FORMATS[form]}.gguf"
    if not gguf.exists():
        run_quietly(HERE / "to_gguf.py", model, gguf, "--type", FORMATS[form])
    quantization = [] if form == "16-bit" else [f"quantization={form}"]
    yield FLASH, run_workloads("llamacpp", gguf, "flash_attention=true")
    yield OURS, run_workloads("radixlm", model, "device=cpu", *quantization)
    yield PLAIN, run_workloads("llamacpp", gguf, "flash_attention=false")


def print_table(path):
    results = defaultdict(lambda: defaultdict(list))  # {(model, format): {(engine, workload): figures}}
    for row in map(json.loads, path.read_text().splitlines()):
        for workload in WORKLOADS:
            results[row["model"], row["format"]][row["engine"], workload].append(row["figures"][workload])

    print("\nTokens/s, as radixlm / llama.cpp = ratio\n")
    print(f"| Model | Weights | {' | '.join(f'`{name}`' for name in WORKLOADS)} |\n|---|---|--:|--:|--:|")
    for (model, form), figures in results.items():
        cells = []
        for workload in WORKLOADS:
            ours, *theirs = (statistics.median(figures[engine, workload]) for engine in (OURS, FLASH, PLAIN))
            cells.append(f"{ours:,.0f} / {max(theirs):,.0f} = {ours / max(theirs):.2f}")
        print(f"| {Path(model).name} | {form} against {FORMATS[form].upper()} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=MODELS, help="hub names or folders that to_gguf.py accepts")
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("build/cpu"), help="for GGUF files; needs 2 GB")
    parser.add_argument("--results", type=Path, default=Path("build/cpu.jsonl"))
    args = parser.parse_args()

    for folder in (args.folder, args.results.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with args.results.open("a") as file:
        for _, model, form in product(range(args.rounds), args.models, args.formats):
            for engine, figures in list(run_round(model, form, args.folder)):  # a whole round or none of it
                row = {"model": model, "format": form, "engine": engine, "figures": figures}
                print(json.dumps(row), file=file, flush=True)
    print_table(args.results)


if __name__ == "__main__":
    main()
