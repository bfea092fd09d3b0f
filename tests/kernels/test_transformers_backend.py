"""transformers' layers over the Triton kernels."""

import pytest
import torch
from families import generating
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from tiny import make_checkpoint

from radixlm.kernels.operands import Rows


@pytest.mark.slow
def test_a_rehearsal_in_which_no_kernel_runs_and_then_a_request(make_triton, tmp_path, monkeypatch):
    fields = {"sliding_window": 10, "num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 32}
    folder, prompt = make_checkpoint(tmp_path, "gpt_oss", **fields), random_tokens(0, 20)
    scores, token_ids, _ = generating(folder)(prompt, 3)
    if not torch.cuda.is_available():
        kernels = make_triton(torch.float32)

        def prepare(rehearse):
            with monkeypatch.context() as patch:
                patch.setattr(kernels, "launch", lambda *_, **__: None)
                patch.setattr(kernels, "locate", lambda _, slots, *__: Rows(slots, *[slots * 0 - 999] * 3))
                rehearse()

        kernels.prepare = prepare
        monkeypatch.setattr("radixlm.worker.startup.choose_kernels", lambda *_: kernels)
    sizes = {"max_total_tokens": 128, "chunked_prefill_size": 16, "max_running_requests": 2, "context_length": 32}
    with Harness(folder, model_impl="transformers", dtype="float32", page_size=4, **sizes) as engine:
        (reply,) = engine.run(request(0, prompt, 3, logprobs=ALL_LOGPROBS))
    assert [entry.value for entry in reply.prompt_logprobs] == pytest.approx(scores, abs=1e-4)
    assert reply.token_ids == token_ids
