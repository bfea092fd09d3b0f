"""`radixlm bench offline`: every prompt at once, to an `Engine` in this process or to a server of its own."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from radixlm.config import ServerArgs
from radixlm.errors import EngineError
from radixlm.tools import flags, reports
from radixlm.tools.bench.backends import Generate, RunSettings
from radixlm.tools.bench.datasets import BenchPrompt, DatasetSampler, add_dataset_flags
from radixlm.tools.bench.load_generator import read_state, send_all
from radixlm.tools.client import Client
from radixlm.tools.local_server import launched
from radixlm.tools.profile import announce, profiled

NUM_WARMUP_PROMPTS = NUM_WARMUP_TOKENS = 16
LABELS = {
    "backend": "Backend",
    "successful_requests": "Successful requests",
    "total_latency": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "last_gen_throughput": "Last generation throughput (tok/s)",
    "request_throughput": "Request throughput (req/s)",
    "input_throughput": "Input token throughput (tok/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_throughput": "Total token throughput (tok/s)",
}


def add_flags(parser: ArgumentParser) -> None:
    flags.add_launch_flags(parser)
    backends = "engine (the default) runs in this process, and runtime behind HTTP."
    parser.add_argument("--backend", choices=("engine", "runtime"), default="engine", help=backends)
    parser.add_argument("--result-filename", metavar="FILE", help="Append the result here, as a line of JSON.")
    flags.add_switch(parser, "--disable-ignore-eos", "Let replies end early.")
    flags.add_extra_body(parser, "A JSON object of sampling parameters to add, or to replace.")
    flags.add_switch(parser, "--skip-warmup", "Do not run a few short requests first.")
    flags.add_switch(parser, "--profile", "Record a trace meanwhile.")
    add_dataset_flags(parser)


def run(options: Namespace) -> None:
    args = flags.resolve_args(options, log_level="warning")
    reports.check_writable(options.result_filename)
    from radixlm.text.tokenizer import Tokenizer

    prompts = DatasetSampler(options, Tokenizer(args)).sample()
    with _open_backend(args, options) as backend:
        if not options.skip_warmup:
            backend.generate([_shortened(prompt) for prompt in prompts[:NUM_WARMUP_PROMPTS]])
            backend.flush()
        with backend.profiled() if options.profile else nullcontext():
            began = time.perf_counter()
            num_output = backend.generate(prompts)
            seconds = time.perf_counter() - began
        state = backend.read_state()
    num_input = sum(prompt.num_tokens for prompt in prompts)
    result = {
        "backend": options.backend,
        "successful_requests": len(prompts),
        "total_latency": seconds,
        "total_input_tokens": num_input,
        "total_output_tokens": num_output,
        "request_throughput": len(prompts) / seconds,
        "input_throughput": num_input / seconds,
        "output_throughput": num_output / seconds,
        "total_throughput": (num_input + num_output) / seconds,
        "last_gen_throughput": state["last_gen_throughput"],
    }
    reports.append_result(options.result_filename, result)
    reports.print_figures("Offline benchmark", {label: result[key] for key, label in LABELS.items()})


def _shortened(prompt: BenchPrompt) -> BenchPrompt:
    return prompt._replace(num_output_tokens=min(prompt.num_output_tokens, NUM_WARMUP_TOKENS))


def _params(prompt: BenchPrompt, options: Namespace) -> dict[str, Any]:
    own = {"temperature": 0, "max_new_tokens": prompt.num_output_tokens, "ignore_eos": not options.disable_ignore_eos}
    return own | dict(options.extra_request_body)


class _InProcess:
    def __init__(self, engine: Any, options: Namespace) -> None:
        self._engine, self._options = engine, options

    def generate(self, prompts: list[BenchPrompt]) -> int:
        # One call, as a user's would be. An interval that no reply reaches leaves only its first and last events.
        params = [{"stream_interval": 2**30} | _params(prompt, self._options) for prompt in prompts]
        field = "input_ids" if self._options.tokenize_prompt else "prompt"
        inputs: dict[str, Any] = {field: [prompt.content for prompt in prompts]}
        if prompts[0].images:
            inputs["image_data"] = [prompt.images for prompt in prompts]
        num_tokens = 0
        with reports.progress(len(prompts), "Requests") as bar:
            for event in self._engine.generate(sampling_params=params, stream=True, **inputs):
                if event["meta_info"]["finish_reason"]:
                    num_tokens += event["meta_info"]["completion_tokens"]
                    bar.update()
        return num_tokens

    def flush(self) -> None:
        self._engine.flush_cache()

    @contextmanager
    def profiled(self) -> Iterator[None]:
        self._engine.start_profile()
        yield
        announce(self._engine.stop_profile())

    def read_state(self) -> reports.Result:
        return dict(self._engine.get_server_info()["internal_states"][0])


class _OverHttp:
    def __init__(self, client: Client, options: Namespace) -> None:
        self._client, self._options = client, options

    def generate(self, prompts: list[BenchPrompt]) -> int:
        bodies = ({"sampling_params": _params(prompt, self._options)} for prompt in prompts)
        requests = [Generate(p, RunSettings(stream=False, extra=body)) for p, body in zip(prompts, bodies, strict=True)]
        send_all(self._client, requests)
        if error := next((request.error for request in requests if request.error), None):
            raise EngineError(error)
        return sum(request.num_tokens or 0 for request in requests)

    def flush(self) -> None:
        self._client.post("/flush_cache")

    def profiled(self) -> AbstractContextManager[object]:
        return profiled(self._client)

    def read_state(self) -> reports.Result:
        return read_state(self._client)


@contextmanager
def _open_backend(args: ServerArgs, options: Namespace) -> Iterator[_InProcess | _OverHttp]:
    if options.backend == "runtime":
        with launched(args) as client:
            yield _OverHttp(client, options)
        return
    from radixlm.engine.api import Engine

    with Engine(server_args=args) as engine:
        yield _InProcess(engine, options)
