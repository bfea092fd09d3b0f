"""Perplexity with double sparsity against dense attention, on the end of a long text.

    radixlm calibrate MODEL --text BOOK --output channels.json
    python benchmarks/double_sparsity.py MODEL BOOK channels.json

The context is computed once. Its last tokens are then scored as a prompt, which is dense, and as an output.
"""

import argparse
import math
from array import array
from pathlib import Path

import numpy as np
import torch

from radixlm.config import ServerArgs
from radixlm.kernels.operands import Layout
from radixlm.model_runner.slot_tables import write_admissions
from radixlm.models.registry import open_model
from radixlm.plan import Admission
from radixlm.text.tokenizer import Tokenizer
from radixlm.types import Request
from radixlm.worker.startup import build_worker

CHUNK = 128


def compute(runner, tokens, num_prompt_tokens, positions, *, scored=True):
    """The loss of the token after each of the positions."""
    admission = Admission(0, Request("", tokens[:num_prompt_tokens]), tokens)
    write_admissions(runner.tables, [admission])
    runner.admit(admission)
    losses = []
    for start in positions[::CHUNK]:
        length = min(CHUNK, positions.stop - start)
        hidden = runner(Layout(*np.array([[0], [start], [length], [0]], np.int32), [], None))
        if scored:
            logits = runner.model.logits(runner.kernels, hidden).cpu()
            targets = torch.tensor(tokens[start + 1 : start + length + 1])
            losses += torch.nn.functional.cross_entropy(logits, targets, reduction="none").tolist()
    return np.array(losses)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in "model", "text", "config":
        parser.add_argument(name)
    parser.add_argument("--skip", type=int, default=50_000, help="characters, to pass the text of the calibration")
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--scored", type=int, default=1000, help="the last tokens of the context")
    parser.add_argument("--heavy-tokens", type=int, default=875, help="by default an eighth of the shortest context")
    parser.add_argument("--heavy-channels", type=int, default=32)
    options = parser.parse_args()
    args = ServerArgs(
        model_path=options.model, context_length=options.context + 1, max_total_tokens=options.context + 64,
        max_running_requests=1, enable_double_sparsity=True, ds_channel_config_path=options.config,
        ds_heavy_token_num=options.heavy_tokens, ds_heavy_channel_num=options.heavy_channels,
        ds_sparse_decode_threshold=0,
    )  # fmt: skip
    text = Path(options.text).read_text(encoding="utf-8")[options.skip :]
    tokens = array("i", next(Tokenizer(args).encode([text]))[: options.context + 1])
    runner = build_worker(args, open_model(args)).worker.runner
    runner.tables.pages[:, 0] = torch.arange(runner.tables.pages.shape[2])

    first = options.context - options.scored
    compute(runner, tokens, first, range(first), scored=False)
    dense, sparse = (compute(runner, tokens, n, range(first, options.context)) for n in (options.context, first))
    gaps = sparse - dense
    print(f"perplexity: dense {math.exp(dense.mean()):.3f}, sparse {math.exp(sparse.mean()):.3f}")
    print(f"change: {math.expm1(gaps.mean()):+.2%}, standard error {gaps.std() / math.sqrt(len(gaps)):.2%}")


if __name__ == "__main__":
    main()
