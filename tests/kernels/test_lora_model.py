"""Adapters in a whole pass through a model, on the Triton kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from radixlm.checkpoint import open_checkpoint
from radixlm.config import ServerArgs
from radixlm.kernels import Kernels
from radixlm.kernels.operands import Layout
from radixlm.kernels.transfer import join, upload
from radixlm.model_loader.loader import load_weights
from radixlm.model_runner.lora_slots import LoraSlots
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.model_runner.slot_tables import create_tables
from radixlm.models.registry import find_family


@pytest.mark.slow
def test_one_graphs_inputs_serve_any_adapters(make_triton, tiny_llama, tmp_path):
    """A padded step, computed from the shapes of another that had no adapters, as a replay is."""
    from adapting import make_adapter  # needs PEFT

    for seed in range(3):
        make_adapter(tiny_llama, tmp_path / str(seed), seed)
    args = ServerArgs(model_path=tiny_llama, lora_paths=sorted(tmp_path.iterdir()), max_loras_per_batch=2)
    config, tuned = open_checkpoint(args).config, make_triton(torch.float32)
    family, ones, results = find_family(config), np.ones(3, np.int32), []
    step = Layout(np.int32([0, 1, 2]), ones - 1, ones, np.int32([0, 1, 2]), [], None)
    for kernels, layout in (tuned, replace(step, num_padded_rows=4)), (Kernels(tuned.device, torch.float32), step):
        model, names, device = family.build(config), family.find_names(config), kernels.device
        slots, tables = LoraSlots(args, model, names, kernels, 3), create_tables(3, 16, 1, 16, device)
        load_weights(model, names, kernels, args)
        runner = ModelRunner(model, kernels, tables, 16, lora=slots)
        runner.allocate_pools([3], 16)
        tables.num_tokens[:], tables.pages[0, :, 0] = 1, torch.arange(3)
        captured = runner.prepare(layout)
        for adapters in (1, 0, 2), (3, 2, 3):
            for slot, adapter in enumerate(adapters):
                slots.admit(slot, adapter)
            results.append(runner.compute(captured, upload(join([*runner.prepare(layout).values()]), device))[:3])
    torch.testing.assert_close(results[:2], results[2:], atol=1e-3, rtol=1e-4)
    assert len({round(row.sum().item(), 2) for row in torch.cat(results[2:])}) == 4
