"""Compare radixlm with SGLang on one GPU: the offline workloads, start-up, pool size and streaming over HTTP.

    python benchmarks/compare.py [--shapes Qwen3-0.6B] [--parts offline,online] [--chart docs/gpu.svg]
    python benchmarks/compare.py --shapes popular --results build/popular.jsonl --chart docs/gpu-popular.svg

SGLang must be installed, or lie in the folder that SGLANG names. Figures are appended to a results file, and the
report shows the latest of each; with `--parts ""` it only reports. The servers start with an empty kernel cache.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
STREAMS = {"Llama-3.1-8B": 64, "Qwen3-0.6B": 128}
HYBRID = ["max_mamba_cache_size=1280"]  # SGLang needs five states for each running request
TEXT_ONLY = ["enable_multimodal=false"]
POPULAR = {  # the arguments of make_checkpoint.py, and SGLang's own settings
    "Gemma 4 26B-A4B, 18 layers": ("google/gemma-4-26B-A4B 18", TEXT_ONLY),
    "Nemotron 3 Nano, 26 layers": (
        "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 26",
        [*HYBRID, "moe_runner_backend=triton"],
    ),
    "Qwen3.5-35B-A3B FP8, 16 layers": ("Qwen/Qwen3.5-35B-A3B 16 --format block-fp8", HYBRID + TEXT_ONLY),
    "Qwen3.5-27B FP8, 16 layers": ("Qwen/Qwen3.5-27B 16 --format block-fp8", HYBRID + TEXT_ONLY),
    "gpt-oss-20b MXFP4": ("openai/gpt-oss-20b --format mxfp4", []),
    "Llama-3.1-8B FP8, 16 layers": ("Llama-3.1-8B 16 --format block-fp8", []),
    "Llama-3.1-8B AWQ, 16 layers": ("Llama-3.1-8B 16 --format awq", []),
}
LIMITS = ["max_total_tokens=262144", "max_running_requests=256", "context_length=16384"]
WORKLOADS = {  # each with its name in the chart
    "single": "One request",
    "batch32": "32 requests",
    "prefill": "Long prompts",
    "mixed": "256 mixed",
    "sampled": "256 mixed, sampled",
    "prefix": "Shared prefixes",
    "json": "JSON schema",
}
POPULAR_WORKLOADS = list(WORKLOADS)[:4]
THROUGHPUT = "Output token throughput (tok/s)"
ONLINE = [
    "Successful requests",
    THROUGHPUT,
    "Median TTFT (ms)",
    "Median ITL (ms)",
    "P99 ITL (ms)",
]


def run_offline(engine, checkpoint, shape):
    variables = {"PYTHONPATH": os.environ["SGLANG"]} if engine == "sglang" and "SGLANG" in os.environ else {}
    with tempfile.NamedTemporaryFile("r") as out:
        options = ["--only", ",".join(WORKLOADS), "--out", out.name]
        if shape in POPULAR:
            settings = LIMITS + (["attention_backend=null", *POPULAR[shape][1]] if engine == "sglang" else [])
            options += ["--only", ",".join(POPULAR_WORKLOADS), *(f"--set={setting}" for setting in settings)]
        command = [sys.executable, HERE / "workloads.py", engine, checkpoint, *options]
        subprocess.run(command, env=os.environ | variables, check=True)
        return json.load(out)["figures"]


def run_online(engine, checkpoint, streams):
    command = ["bash", HERE / "online.sh", engine, checkpoint, str(streams)]
    report = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(report, flush=True)
    figures = {name: float(re.search(re.escape(name) + r":\s+([\d.]+)", report)[1]) for name in ONLINE}
    if engine == "radixlm":
        figures["start-up seconds, nothing cached"] = float(re.search(r"healthy after (\d+)", report)[1])
    return figures


def measure(shape, parts, engines, folder):
    checkpoint = folder / shape
    if not (checkpoint / "tokenizer.json").exists():
        source, *options = POPULAR[shape][0].split() if shape in POPULAR else [shape]
        subprocess.run([sys.executable, HERE / "make_checkpoint.py", source, checkpoint, *options], check=True)
    if "online" in parts and shape in STREAMS:
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)  # the servers fill it for the offline runs
        yield from ((engine, run_online(engine, checkpoint, STREAMS[shape])) for engine in engines)
    if "offline" in parts:
        yield from ((engine, run_offline(engine, checkpoint, shape)) for engine in engines)


def read_results(path):
    """{shape: {figure: {engine: value}}}"""
    results = {}
    for line in path.read_text().splitlines():
        row = json.loads(line)
        for name, value in row["figures"].items():
            results.setdefault(row["shape"], {}).setdefault(name, {})[row["engine"]] = value
    return results


def print_tables(results):
    for shape, figures in results.items():
        print(f"\n| {shape} | radixlm | SGLang | ratio |\n|---|--:|--:|--:|")
        for name, values in figures.items():
            pair = [values.get("radixlm"), values.get("sglang")]
            cells = ["" if value is None else f"{value:,.{0 if value >= 100 else 1}f}" for value in pair]
            print(f"| {name} | {' | '.join(cells)} | {f'{pair[0] / pair[1]:.2f}' if all(pair) else ''} |")


def draw_chart(results, path):
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    first, width = next(iter(results.values())), min(len(results), 4)
    bars = {name: label for name, label in (WORKLOADS | {THROUGHPUT: "Streams over HTTP"}).items() if name in first}
    height = -(-len(results) // width)
    size = (9 if width < 4 else 11, height * (0.7 + 0.3 * len(bars)))
    figure, panels = pyplot.subplots(height, width, figsize=size, sharex=height > 1, sharey=True, squeeze=False)
    for panel, (shape, figures) in zip(panels.flat, results.items(), strict=False):
        ratios = [figures[name]["radixlm"] / figures[name]["sglang"] for name in reversed(bars)]
        panel.bar_label(panel.barh([*reversed(bars.values())], ratios, color="#3465a4"), fmt=" %.2f")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(shape, fontsize=10)
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    for panel in panels.flat[len(results) :]:
        panel.set_visible(False)
    figure.supxlabel("throughput, as a multiple of SGLang's", fontsize=10)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", default=",".join(STREAMS), help="or popular, for those in POPULAR")
    parser.add_argument("--parts", default="offline,online")
    parser.add_argument("--engines", default="radixlm,sglang")
    parser.add_argument("--folder", type=Path, default=Path("build/compare"), help="needs 18 GB; popular, 115")
    parser.add_argument("--results", type=Path, default=Path("build/compare.jsonl"))
    parser.add_argument("--chart", help="draw the ratios into this file; needs matplotlib")
    args = parser.parse_args()

    for folder in (args.folder, args.results.parent):
        folder.mkdir(parents=True, exist_ok=True)
    shapes = POPULAR if args.shapes == "popular" else args.shapes.split(",")
    for shape in shapes if args.parts else ():
        for engine, figures in measure(shape, args.parts.split(","), args.engines.split(","), args.folder.resolve()):
            with args.results.open("a") as file:
                print(json.dumps({"shape": shape, "engine": engine, "figures": figures}), file=file)
    results = read_results(args.results)
    print_tables(results)
    if args.chart:
        draw_chart(results, args.chart)


if __name__ == "__main__":
    main()
