"""Times a workload on the base model, then with its requests spread over random LoRA adapters of every matrix.

    python make_checkpoint.py Llama-3.1-8B /tmp/8b --no-weights
    python adapters.py /tmp/8b --load-format dummy

The checkpoint is a folder whose modules are named as Llama's are.
"""

import argparse
import json
import random
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from workloads import WORKLOADS, Job, run, setting

from radixlm import Engine


def write_adapter(folder: Path, config: dict, rank: int) -> None:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    query, key = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    attention = {"q": (hidden, query), "k": (hidden, key), "v": (hidden, key), "o": (query, hidden)}
    mlp = {"gate": (hidden, inner), "up": (hidden, inner), "down": (inner, hidden)}
    noise, tensors = (0.01 * torch.randn(rank * max(inner, query, hidden))).bfloat16(), {}
    for layer in range(config["num_hidden_layers"]):
        for branch, shapes in ("self_attn", attention), ("mlp", mlp):
            for kind, (inputs, outputs) in shapes.items():
                module = f"base_model.model.model.layers.{layer}.{branch}.{kind}_proj"
                tensors[f"{module}.lora_A.weight"] = noise.roll(layer)[: rank * inputs].view(rank, inputs)
                tensors[f"{module}.lora_B.weight"] = noise.roll(-layer)[: rank * outputs].view(outputs, rank)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def measure(engine: Engine, unit: str, job: Job, names: list[str] | None) -> float:
    [(prompts, sampling)] = job
    named = SimpleNamespace(flush_cache=engine.flush_cache, generate=partial(engine.generate, lora_path=names))
    run(named, unit, [(prompts, [params | {"max_new_tokens": 4} for params in sampling])])  # to warm up
    return run(named, unit, job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--workload", choices=sorted(WORKLOADS.keys() - {"json", "multi-turn"}), default="batch32")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--set", type=setting, action="append", default=[], help="an Engine argument")
    args = parser.parse_args()

    unit, make_job = WORKLOADS[args.workload]
    [(prompts, _)] = job = make_job(random.Random(0))
    num_tokens = sum(len(prompt) + params["max_new_tokens"] + 512 for prompt, params in zip(*job[0], strict=True))
    settings = {"model_path": args.checkpoint, "load_format": args.load_format, "skip_tokenizer_init": True}
    settings |= {"max_running_requests": len(prompts), "max_total_tokens": num_tokens, **dict(args.set)}
    with Engine(**settings) as engine:
        base = measure(engine, unit, job, None)
    print(f"{args.workload} without LoRA: {base:.0f} {unit}/s", flush=True)

    names = [str(index % args.adapters) for index in range(len(prompts))]
    with tempfile.TemporaryDirectory() as folder:  # each name is a load of its own, with its own copy on the device
        write_adapter(Path(folder), json.loads((args.checkpoint / "config.json").read_text()), args.rank)
        engine = Engine(**settings, lora_paths=dict.fromkeys(names, folder), max_loras_per_batch=args.adapters)
    with engine:
        rate = measure(engine, unit, job, names)
    print(f"with {len(set(names))} adapters of rank {args.rank}: {rate:.0f} {unit}/s, {rate / base:.3f} of that")


if __name__ == "__main__":
    main()
