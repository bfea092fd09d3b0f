"""Time a hybrid model with Qwen3.5's shapes and random weights, and its gated delta rule alone.

    python benchmarks/hybrid.py [--size 0.8B] [--layers 24] [--prompt 256] [--batch 8]

A speed is the best of three runs, each with new prompts. "Next turn" extends a finished request by 20 tokens.
"""

import argparse
import random
import tempfile
import time

import numpy as np
import torch
from transformers import AutoConfig

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.kernels import choose_kernels
from radixlm.kernels.delta import Delta, DeltaHeads, DeltaWeights
from radixlm.kernels.operands import KVView, Layout, Norm
from radixlm.runner.states import schedule_states

SMALL = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
SIZES = {"0.8B": SMALL | {"num_hidden_layers": 24, "linear_num_value_heads": 16, "tie_word_embeddings": True}, "9B": {}}
NEW_TOKENS = 40


def best_seconds(work):
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def time_rule(config, num_spans, length, num_repeats=20):
    """Seconds for one layer. On a GPU, short steps are bound by the host's launches, which a graph saves."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    delta = choose_kernels(device, dtype, ServerArgs(model_path="none")).kit(Delta)
    heads = DeltaHeads(config.linear_num_key_heads, config.linear_num_value_heads, 128, 128, 4)
    slots, ones = np.arange(num_spans, dtype=np.int32), np.ones(num_spans, np.int32)
    work = schedule_states(Layout(slots, ones, ones * length, slots * length, [], None))
    with device:
        small = torch.rand(heads.num_values)
        weights = DeltaWeights(torch.randn(4, heads.num_channels), small, small, Norm(torch.ones(128), 1e-6))
        pool, x = (
            torch.zeros(num_spans, heads.num_state_floats),
            torch.randn(len(work["owners"]), sum(heads.input_sizes)),
        )
        states, x = KVView(pool, None, {name: torch.tensor(array) for name, array in work.items()}), x.to(dtype)
    return best_seconds(lambda: [delta.mix(x, heads, weights, states).shape for _ in range(num_repeats)]) / num_repeats


def time_engine(engine, prompt_tokens, batch):
    rng = random.Random(0)

    def generate(count, length, new_tokens, start=()):
        prompts = [[*start, *(rng.randrange(1000) for _ in range(length))] for _ in range(count)]
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return prompts[0], engine.generate(input_ids=prompts, sampling_params=sampling)[0]

    print(f"prompt: {prompt_tokens / best_seconds(lambda: generate(1, prompt_tokens, 1)):.0f} tokens/s")
    for count in (1, batch):
        seconds = best_seconds(lambda count=count: generate(count, 1, NEW_TOKENS))
        print(f"decoding {count}: {count * NEW_TOKENS / seconds:.1f} tokens/s")
    prompt, reply = generate(1, prompt_tokens, NEW_TOKENS)
    began = time.perf_counter()
    prompt, reply = generate(1, 20, 1, prompt + reply["output_ids"])
    milliseconds = 1e3 * (time.perf_counter() - began)
    print(f"next turn: {milliseconds:.0f} ms, {reply['meta_info']['cached_tokens']} of {len(prompt)} tokens cached")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="0.8B")
    parser.add_argument("--layers", type=int, help="a multiple of 4, to cut the model short")
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--batch", type=int, default=8)
    args = parser.parse_args()
    fields = SIZES[args.size] | ({"num_hidden_layers": args.layers} if args.layers else {})
    config = AutoConfig.for_model("qwen3_5_text", architectures=["Qwen3_5ForCausalLM"], **fields)

    for num_spans, length in ((1, args.prompt), (args.batch, 1)):
        print(f"delta rule, {num_spans} x {length} tokens: {1e6 * time_rule(config, num_spans, length):.0f} us a layer")
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        sizes = {"max_running_requests": args.batch, "max_total_tokens": 4 * args.prompt + 128 * args.batch}
        with Engine(model_path=folder, load_format="dummy", skip_tokenizer_init=True, **sizes) as engine:
            time_engine(engine, args.prompt, args.batch)


if __name__ == "__main__":
    main()
