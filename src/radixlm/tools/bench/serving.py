"""`radixlm bench serving`. Several rates or concurrency limits make a sweep, with a run for each pair."""

import logging
import math
import time
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np

from radixlm.errors import EngineError, StartupError
from radixlm.tools import flags, reports
from radixlm.tools.bench import plot
from radixlm.tools.bench.backends import BACKENDS, Chat, Generate, RunSettings, TensorRT, TimedRequest, Truss
from radixlm.tools.bench.datasets import BenchPrompt, DatasetSampler, add_dataset_flags, load_tokenizer
from radixlm.tools.bench.hit_rate import summarize_hits
from radixlm.tools.bench.load_generator import find_placeholder, read_state, require_success, send_all, summarize
from radixlm.tools.client import Client
from radixlm.tools.profile import profiled

logger = logging.getLogger(__name__)

WARMUP_TOKENS = 32
SETTINGS = (
    "backend",
    "dataset_name",
    "sharegpt_output_len",
    "random_input_len",
    "random_output_len",
    "random_range_ratio",
)
LABELS = {
    "backend": "Backend",
    "request_rate": "Traffic request rate",
    "max_concurrency": "Max request concurrency",
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "total_output_tokens_retokenized": "Total generated tokens (retokenized)",
    "request_throughput": "Request throughput (req/s)",
    "input_throughput": "Input token throughput (tok/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_throughput": "Total token throughput (tok/s)",
    "concurrency": "Concurrency",
    "accept_length": "Accept length",
    "cache_hit_rate": "Cache hit rate",
    "best_cache_hit_rate": "Best possible hit rate",
    "working_set_tokens": "Working set (tokens)",
    "cached_turns": "Cached turns",
    "median_cached_ttft_ms": "Median TTFT of cached turns (ms)",
    "p99_cached_ttft_ms": "P99 TTFT of cached turns (ms)",
    **{
        f"{kind}_{key}_ms": f"{kind.title()} {name} (ms)"
        for key, name in (("e2e_latency", "E2E Latency"), ("ttft", "TTFT"), ("tpot", "TPOT"), ("itl", "ITL"))
        for kind in ("mean", "median", "p99")
    },
}
SWEPT = ("request_rate", "max_concurrency", "output_throughput", "median_ttft_ms", "median_tpot_ms", "p99_itl_ms")


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [flags]"
    names = f"The form of the requests: {', '.join(BACKENDS)}. Default: sglang, which radixlm speaks."
    parser.add_argument("--backend", choices=BACKENDS, default="sglang", metavar="NAME", help=names)
    parser.add_argument("--model", help="The model's name in the API. Default: the server's first.")
    parser.add_argument("--tokenizer", "--tokenizer-path", metavar="MODEL", help="Default: the model's.")
    flags.add_switch(parser, "--trust-remote-code", "Run the code that the tokenizer ships with.")
    flags.add_address_flags(parser)

    load = parser.add_argument_group("load")
    flags.add_number(load, "--request-rate", [math.inf], "Requests a second, as a Poisson process.", 1e-6, math.inf)
    flags.add_number(load, "--max-concurrency", [None], "The most requests at a time. Several values make a sweep.")
    flags.add_switch(load, "--use-trace-timestamps", "mooncake: send each request at the trace's time.")
    flags.add_number(load, "--mooncake-slowdown-factor", 1.0, "mooncake: multiplies the trace's times.", low=0.0)
    flags.add_number(load, "--warmup-requests", 1, "Requests that are sent first, and not counted.", low=0)
    flags.add_switch(load, "--flush-cache", "Empty the prefix cache after the warm-up. A sweep always does.")
    flags.add_switch(load, "--disable-stream", "Ask for whole replies.")
    flags.add_switch(load, "--disable-ignore-eos", "Let replies end early.")
    flags.add_switch(load, "--return-logprob", "Ask for the output's logprobs.")
    load.add_argument("--lora-name", nargs="*", default=[], metavar="NAME", help="Adapters to pick from at random.")
    flags.add_extra_body(load)
    add_dataset_flags(parser, has_turns=True)

    output = parser.add_argument_group("output")
    output.add_argument(
        "--output-file", metavar="FILE", help="Append each run's result here. Default: BACKEND_DATE_....jsonl."
    )
    flags.add_switch(output, "--output-details", "Add each request's lengths, times, text and error.")
    output.add_argument("--plot", metavar="FILE", help="Draw the runs here. A sweep's default is beside its results.")
    flags.add_switch(output, "--profile", "Have the server record a trace meanwhile.")
    flags.add_switch(output, "--disable-tqdm", "Show no progress bar.")


def run(options: Namespace) -> None:
    protocol, port = BACKENDS[options.backend]
    _check(options, protocol)
    points = list(product(options.request_rate, options.max_concurrency))
    path = options.output_file or f"{options.backend}_{time.strftime('%m%d')}_{options.dataset_name}.jsonl"
    picture = options.plot or _default_picture(path, len(points))
    reports.check_writable(path, picture)
    if picture:
        plot.check_picture(picture)

    with Client.of(options, port) as client:
        settings, tokenizer_name = _ask_server(client, options, protocol)
        tokenizer = load_tokenizer(tokenizer_name, trust_remote_code=options.trust_remote_code)
        placeholder = find_placeholder(client) if protocol is Generate else None
        sampler = DatasetSampler(options, tokenizer, for_chat=protocol is Chat, placeholder=placeholder)
        prompts = sampler.sample()
        gaps = sampler.random.exponential(size=len(prompts) - 1)
        adapters = sampler.random.choice(options.lora_name or [None], len(prompts)).tolist()
        num_short = min(prompts[0].num_output_tokens, WARMUP_TOKENS)
        short = prompts[0]._replace(num_output_tokens=num_short, later_turns=())
        if warmups := [protocol(short, settings, adapters[0]) for _ in range(options.warmup_requests)]:
            send_all(client, warmups, hidden=True)
            require_success(warmups, "the warm-up")

        results = []
        for rate, limit in points:
            if options.flush_cache or len(points) > 1:
                _flush(client, is_required=options.flush_cache)
                warmups = []
            requests = [protocol(prompt, settings, lora) for prompt, lora in zip(prompts, adapters, strict=True)]
            arrivals = _replay(prompts, options) or [0.0, *np.cumsum(gaps / rate).tolist()]
            with profiled(client) if options.profile else nullcontext():
                seconds = send_all(client, requests, arrivals, limit, hidden=options.disable_tqdm)
            require_success(requests, "every request")
            requests = [turn for first in requests for turn in (first, *first.later_turns)]
            figures, details = summarize(requests, seconds, tokenizer)
            figures |= summarize_hits(requests, warmups)
            result = {name: getattr(options, name) for name in SETTINGS}
            result |= {"request_rate": rate, "max_concurrency": limit}
            results.append(result := result | figures | {"accept_length": _accept_length(client, options.backend)})
            reports.append_result(path, result | details if options.output_details else result)
            reports.print_figures("Serving benchmark", {label: result[key] for key, label in LABELS.items()})
            if errors := list(filter(None, details["errors"])):
                logger.warning("%d requests failed, and are left out; the first: %s", len(errors), errors[0])

    if len(results) > 1:
        print("\n" + reports.table(results, {key: LABELS[key] for key in SWEPT}))
    print(f"Results: {path}")
    if picture:
        plot.draw({Path(path).stem: results}, picture)


def _check(options: Namespace, protocol: type[TimedRequest]) -> None:
    for feature, is_wanted, cause in (
        ("ids", options.tokenize_prompt, "--tokenize-prompt"),
        ("images", options.dataset_name in ("mmmu", "random-image"), "images"),
        ("turns", options.dataset_name == "agents", "an agent's history of token ids"),
        ("lora", options.lora_name, "--lora-name"),
        ("logprobs", options.return_logprob, "--return-logprob"),
    ):
        if is_wanted and feature not in protocol.features:
            able = ", ".join(name for name, (kind, _) in BACKENDS.items() if feature in kind.features)
            raise StartupError(f"the backend {options.backend} has no field for {cause}; use one of {able}")
    if protocol in (TensorRT, Truss) and not options.model:
        raise StartupError(f"the backend {options.backend} does not list its models; give --model")
    if options.use_trace_timestamps and (options.dataset_name != "mooncake" or options.request_rate != [math.inf]):
        raise StartupError("--use-trace-timestamps needs --dataset-name mooncake, and no --request-rate")


def _ask_server(client: Client, options: Namespace, protocol: type[TimedRequest]) -> tuple[RunSettings, str]:
    """The requests' settings, and the name of the tokenizer."""
    model = options.model or client.find_model()
    info = client.describe("/get_server_info") if options.backend.startswith("sglang") else {}
    settings = RunSettings(
        model=model,
        stream=not options.disable_stream,
        ignore_eos=not options.disable_ignore_eos,
        return_logprob=options.return_logprob,
        is_incremental=protocol is Generate and bool(info.get("incremental_streaming_output")),
        extra=options.extra_request_body,
    )
    is_served_name = model == info.get("served_model_name")
    return settings, options.tokenizer or (is_served_name and info.get("tokenizer_path")) or model


def _default_picture(path: str, num_points: int) -> str | None:
    if num_points == 1 or path.startswith("/dev/"):
        return None
    if find_spec("matplotlib"):
        return str(Path(path).with_suffix(".png"))
    logger.warning("The sweep will not be drawn; for that, pip install 'radixlm[tools]'")
    return None


def _replay(prompts: list[BenchPrompt], options: Namespace) -> list[float]:
    return [prompt.arrival * options.mooncake_slowdown_factor for prompt in prompts if options.use_trace_timestamps]


def _flush(client: Client, *, is_required: bool) -> None:
    try:
        client.post("/flush_cache")
    except EngineError as error:
        if is_required:
            raise
        logger.warning("The cache was not emptied, so this run may find the prompts of the last one there: %s", error)


def _accept_length(client: Client, backend: str) -> float | None:
    try:
        return read_state(client).get("avg_spec_accept_length") if backend.startswith("sglang") else None
    except EngineError:  # the figures matter most when the load has brought the server down
        return None
