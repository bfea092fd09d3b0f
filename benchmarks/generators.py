"""Puts the same load on one server with our generator and with SGLang's, in turns, and compares what they report.

    python benchmarks/generators.py TOKENIZER --sglang FOLDER [--url http://127.0.0.1:30000] [--concurrency 32]

FOLDER is where SGLang can be imported from. Without --url the server is a stand-in that sends tokens by the clock, so
that its speed does not depend on the machine. The exit status is 1 if a figure differs by more than 5%.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from aiohttp import web

KEYS = ("total_input_tokens", "total_output_tokens", "output_throughput", "median_e2e_latency_ms")
KEYS += ("median_ttft_ms", "median_tpot_ms", "median_itl_ms")


def serve_by_the_clock(listener, first_seconds, gap_seconds):
    async def generate(request):
        now = asyncio.get_running_loop().time
        began, body = now(), await request.json()
        is_native = "sampling_params" in body
        count = body["sampling_params"]["max_new_tokens"] if is_native else body["max_tokens"]
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for n in range(1, count + 1):
            await asyncio.sleep(began + first_seconds + (n - 1) * gap_seconds - now())
            if is_native:
                meta = {"completion_tokens": n, "finish_reason": {"type": "length"} if n == count else None}
                event = {"text": " word" * n, "meta_info": meta}
            else:
                event = {"choices": [{"text": " word", "finish_reason": "length" if n == count else None}]}
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response

    async def describe(request):
        return web.json_response({"data": [{"id": "clock"}], "internal_states": [{}]})

    app = web.Application()
    app.add_routes([web.post("/generate", generate), web.post("/v1/completions", generate)])
    app.add_routes([web.route("*", "/{path:.*}", describe)])
    web.run_app(app, sock=listener, backlog=4096, print=None)


def measure(package, url, args):
    flags = f"--backend {args.backend} --dataset-name random-ids --random-range-ratio 1 --disable-tqdm --flush-cache"
    flags += f" --random-input-len {args.input_len} --random-output-len {args.output_len}"
    flags += f" --num-prompts {args.waves * args.concurrency} --max-concurrency {args.concurrency}"
    path = os.pathsep.join(filter(None, [args.sglang, os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "result.jsonl")
        command = [sys.executable, "-m", f"{package}.bench_serving", *flags.split(), "--output-file", output]
        command += ["--base-url", url, "--model", args.tokenizer]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{package} failed:\n{done.stderr[-2000:]}")
        return json.loads(output.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("--sglang", default=os.environ.get("SGLANG"))
    parser.add_argument("--url")
    parser.add_argument("--backend", choices=("sglang", "sglang-oai"), default="sglang-oai")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--waves", type=int, default=4, help="requests for each unit of concurrency")
    parser.add_argument("--input-len", type=int, default=512)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--first-ms", type=float, default=500, help="the stand-in's time to the first token")
    parser.add_argument("--gap-ms", type=float, default=20, help="and between tokens")
    parser.add_argument("--alone", action="store_true", help="run only ours")
    args = parser.parse_args()

    if not (url := args.url):
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        url, pace = f"http://127.0.0.1:{listener.getsockname()[1]}", (args.first_ms / 1000, args.gap_ms / 1000)
        multiprocessing.Process(target=serve_by_the_clock, args=(listener, *pace), daemon=True).start()
    runs = {package: [] for package in ("radixlm", "sglang")[: 2 - args.alone]}
    if args.url:
        measure("radixlm", url, args)  # or the first run would pay for the server's warming up
    for turn in range(args.rounds):
        for package in sorted(runs, reverse=bool(turn % 2)):
            runs[package].append(measure(package, url, args))

    for package, own in runs.items():
        print(f"{package}, output tokens a second in each run:", *(f"{run['output_throughput']:.1f}" for run in own))
    worst = 0
    print(f"{'':24}{''.join(f'{package:>12}' for package in runs)}")
    for key in KEYS:
        values = [statistics.median(run[key] for run in own) for own in runs.values()]
        difference = values[0] / values[-1] - 1
        worst = max(worst, abs(difference))
        print(f"{key:24}{''.join(f'{value:12.2f}' for value in values)}" + f"{difference:+9.1%}" * (not args.alone))
    sys.exit(worst > 0.05)


if __name__ == "__main__":
    main()
