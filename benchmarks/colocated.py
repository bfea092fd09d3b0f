#!/usr/bin/env python3
"""Time what a trainer on the engine's GPU does in each step: release memory, resume it, and send new weights.

    python make_checkpoint.py Llama-3.1-8B /tmp/8b --no-weights
    python colocated.py radixlm /tmp/8b          # an Engine in this process
    python colocated.py radixlm-server /tmp/8b   # over HTTP, with CUDA IPC handles
    python colocated.py sglang /tmp/8b --set enable_weights_cpu_backup=true

Without that setting SGLang discards the weights that it releases. The first round is printed apart, since it pins the
host memory. Every update brings other weights, and the logprobs of a prompt show that they arrived and came back.
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import GREEDY, exactly, setting

Tensors = list[tuple[str, torch.Tensor]]


class Server:
    """The methods of `Engine` that this script calls, over HTTP."""

    def __init__(self, **settings: Any) -> None:
        from radixlm import Runtime

        runtime = Runtime(**settings)
        self._call, self.shutdown = runtime.endpoint.call, runtime.shutdown
        self.release_memory_occupation = partial(self._call, "/release_memory_occupation", {})
        self.resume_memory_occupation = partial(self._call, "/resume_memory_occupation", {})

    def generate(self, **fields: Any) -> Any:
        return self._call("/generate", fields)

    def update_weights_from_tensor(self, tensors: Tensors) -> tuple[bool, str]:
        from radixlm.cuda_ipc import share_tensors

        reply = self._call("/update_weights_from_tensor", {"cuda_tensors": [share_tensors(tensors)]})
        return reply["success"], reply["message"]


def allocate_weights(checkpoint: str) -> Tensors:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(checkpoint), dtype=torch.bfloat16)
    return [(name, torch.empty_like(each, device="cuda")) for name, each in model.named_parameters()]


def score(engine: Any) -> float:
    fields = {"input_ids": list(range(300, 364)), "return_logprob": True, "logprob_start_len": 0}
    info = engine.generate(sampling_params=exactly(2, GREEDY), **fields)["meta_info"]
    return statistics.mean(entry[0] for entry in info["input_token_logprobs"][1:] + info["output_token_logprobs"])


def time_call(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def run_round(engine: Any, tensors: Tensors, seed: int, keeps_weights: bool) -> dict[str, float]:
    def update() -> None:
        success, message = engine.update_weights_from_tensor(tensors)
        assert success, message

    torch.manual_seed(seed)
    for _, tensor in tensors:
        tensor.normal_(tensor.ndim == 1, 0.02)
    torch.cuda.synchronize()
    before, figures = score(engine), {"update s": time_call(update)}
    figures["logprob"], free = score(engine), torch.cuda.mem_get_info()[0]
    assert figures["logprob"] != before
    figures["release s"] = time_call(engine.release_memory_occupation)
    figures["freed GiB"] = (torch.cuda.mem_get_info()[0] - free) / 2**30
    figures["resume s"] = time_call(engine.resume_memory_occupation)
    if not keeps_weights:
        update()
    assert score(engine) == figures["logprob"]
    return figures


def start(name: str, checkpoint: str, settings: dict[str, Any]) -> Any:
    create = Server if name == "radixlm-server" else importlib.import_module(name).Engine
    return create(model_path=checkpoint, load_format="dummy", enable_memory_saver=True, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("engine", choices=["radixlm", "radixlm-server", "sglang"])
    parser.add_argument("checkpoint")
    parser.add_argument("--set", type=setting, action="append", default=[], help="an Engine argument")
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_args()

    tensors, settings = allocate_weights(args.checkpoint), dict(args.set)
    keeps_weights = args.engine != "sglang" or settings.get("enable_weights_cpu_backup", False)
    engine = start(args.engine, args.checkpoint, settings)
    try:
        first, *later = (run_round(engine, tensors, seed, keeps_weights) for seed in range(1 + args.repeat))
    finally:
        engine.shutdown()
    for name, value in first.items():
        print(f"{name:10} first {value:8.3f}, then {statistics.median(each[name] for each in later):8.3f}")


if __name__ == "__main__":
    main()
