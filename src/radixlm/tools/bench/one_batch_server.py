"""`radixlm bench one-batch-server`: one streamed batch through `/generate`, on an empty cache."""

import json
import logging
import time
from argparse import ArgumentParser, Namespace
from typing import Any

from radixlm.errors import EngineError
from radixlm.tools import flags, reports
from radixlm.tools.bench.backends import Generate, raise_if
from radixlm.tools.bench.datasets import BenchPrompt, DatasetSampler, add_source_flags, load_tokenizer
from radixlm.tools.bench.load_generator import find_placeholder, read_state
from radixlm.tools.bench.shapes import Shape, add_shape_flags, list_shapes
from radixlm.tools.client import Client
from radixlm.tools.local_server import connect
from radixlm.tools.profile import new_folder, profiled

logger = logging.getLogger(__name__)

NUM_WARMUP_TOKENS = 16
INPUT_UTILISATION = 0.7  # the share of its best rate at which a server is taken to compute prompts, as in SGLang
HEADINGS = {
    "batch_size": "batch size",
    "input_len": "input len",
    "output_len": "output len",
    "latency": "latency (s)",
    "ttft": "TTFT (s)",
    "input_throughput": "input (tok/s)",
    "output_throughput": "output (tok/s)",
}
REPORT_HEADINGS = HEADINGS | {
    "acc_length": "acc length",
    "itl_ms": "ITL (ms)",
    "input_cost": "input cost ($/1M)",
    "output_cost": "output cost ($/1M)",
}


def add_flags(parser: ArgumentParser) -> None:
    add_shape_flags(parser)
    parser.add_argument("--base-url", metavar="URL", help="Use this server, and start none.")
    add_source_flags(parser, "random", ["random", "random-ids", "mmmu"], seed=42)
    flags.add_number(parser, "--temperature", 0.0, "The sampling temperature.", low=0.0)
    flags.add_number(parser, "--client-stream-interval", 1, "Tokens in each event.")
    flags.add_switch(parser, "--return-logprob", "Ask for the output's logprobs.")
    flags.add_switch(parser, "--skip-warmup", "Do not run the first shape briefly first.")
    flags.add_switch(parser, "--show-report", "Print a Markdown report, with the cost of a million tokens.")
    flags.add_number(parser, "--gpu-hour-cost", 2.0, "The price of a GPU for an hour, in dollars.", low=0.0)
    parser.add_argument("--output-path", metavar="FILE", help="Write all the results there, as one JSON array.")
    flags.add_switch(parser, "--profile", "Run each shape again, and record a trace.")
    flags.add_number(parser, "--profile-steps", 3, "Steps in each trace.")
    flags.add_switch(parser, "--profile-by-stage", "Make one trace of prompts and one of decoding.")


def run(options: Namespace) -> None:
    reports.check_writable(options.result_filename, options.output_path)
    given = flags.read_launch_options(options)
    results: list[reports.Result] = []
    with connect(options, options.base_url, used=("model_path", "tokenizer_path", "trust_remote_code")) as client:
        info = client.get("/get_server_info")
        name = given.get("tokenizer_path") or given.get("model_path")
        name = name if name not in (None, "None") and options.base_url else info["tokenizer_path"]
        recipe = Namespace(**vars(options), apply_chat_template=False, random_range_ratio=1.0)
        recipe.tokenize_prompt = options.dataset_name != "mmmu"
        tokenizer = load_tokenizer(name, trust_remote_code=bool(given.get("trust_remote_code")))
        sampler = DatasetSampler(recipe, tokenizer, placeholder=find_placeholder(client))
        for shape in list_shapes(options):
            if shape.batch_size * (shape.input_len + shape.output_len) > info["max_total_num_tokens"]:
                logger.warning(
                    "Skipped %d x (%d + %d): the KV pool holds %d tokens", *shape, info["max_total_num_tokens"]
                )
                continue
            recipe.num_prompts, recipe.random_input_len, recipe.random_output_len = shape
            prompts = sampler.sample()
            if not (results or options.skip_warmup):
                _send(client, prompts, min(shape.output_len, NUM_WARMUP_TOKENS), options)
            results.append(_measure(client, prompts, shape._replace(batch_size=len(prompts)), info, options))
            reports.append_result(options.result_filename, results[-1])
    if not results:
        raise EngineError("no shape fits")
    if options.output_path:
        reports.write_text(options.output_path, json.dumps(results, indent=1) + "\n")
    if options.show_report:
        print(
            f"### {reports.printable(info['model_path'])}\n\nAt ${options.gpu_hour_cost:g} for an hour of each GPU.\n"
        )
    print(reports.table(results, REPORT_HEADINGS if options.show_report else HEADINGS))


def _measure(
    client: Client, prompts: list[BenchPrompt], shape: Shape, info: dict[str, Any], options: Namespace
) -> reports.Result:
    ttft, latency, num_input = _send(client, prompts, shape.output_len, options)
    state, num_output = read_state(client), shape.batch_size * shape.output_len
    input_rate, output_rate = num_input / ttft, num_output / (latency - ttft) if shape.output_len > 1 else None
    dollars = options.gpu_hour_cost / 3600 * info.get("tp_size", 1) * 1e6  # for a million seconds
    traces: list[str] = []
    if options.profile:
        fields = {"num_steps": options.profile_steps, "profile_by_stage": options.profile_by_stage}
        with profiled(client, output_dir=str(new_folder()), **fields) as traces:
            _send(client, prompts, shape.output_len, options)
    return {
        "run_name": options.run_name,
        "model_path": info["model_path"],
        **shape._asdict(),
        "latency": latency,
        "ttft": ttft,
        "input_throughput": input_rate,
        "output_throughput": output_rate,
        "overall_throughput": (num_input + num_output) / latency,
        "last_gen_throughput": state.get("last_gen_throughput"),
        "acc_length": state.get("avg_spec_accept_length"),
        "itl_ms": output_rate and 1000 * shape.batch_size / output_rate,
        "input_cost": dollars / (input_rate * INPUT_UTILISATION),
        "output_cost": output_rate and dollars / output_rate,
        "profile_links": {_stage(path): path for path in traces} or None,
    }


def _send(client: Client, prompts: list[BenchPrompt], output_len: int, options: Namespace) -> tuple[float, float, int]:
    """The seconds until every sequence had a token and until all had ended, and the tokens of the prompts."""
    params = {"temperature": options.temperature, "max_new_tokens": output_len, "ignore_eos": True}
    body = {
        "text" if prompts[0].images else "input_ids": [prompt.content for prompt in prompts],
        "image_data": [prompt.images for prompt in prompts] if prompts[0].images else None,
        "sampling_params": params | {"stream_interval": options.client_stream_interval},
        "return_logprob": options.return_logprob,
        "stream": True,
    }
    starts: dict[int, tuple[float, int]] = {}

    def take(data: bytes) -> None:
        event = Generate.decode(data)
        raise_if(event.error)
        if event.index not in starts:
            starts[event.index] = time.perf_counter(), event.meta_info.prompt_tokens
        if (finish := event.meta_info.finish_reason) and finish.get("type") == "length":
            ended.append(event.index)
            bar.update()

    ended: list[int] = []
    client.post("/flush_cache")
    with reports.progress(len(prompts), "Sequences") as bar:
        began = time.perf_counter()
        client.run(client.stream("/generate", body, take))
        latency = time.perf_counter() - began
    if len(ended) < len(prompts):
        raise EngineError(f"only {len(ended)} of the {len(prompts)} sequences ran to their end; see the server's log")
    return max(starts.values())[0] - began, latency, sum(count for _, count in starts.values())


def _stage(path: str) -> str:
    return next((stage.lower() for stage in ("EXTEND", "DECODE") if f"-{stage}.trace" in path), "all")
