"""What Gemma 4 refuses."""

import pytest
from tiny import GEMMA4_E, make_checkpoint

from radixlm import Engine
from radixlm.errors import RequestError, StartupError

SETTINGS = {"attention_backend": "torch_native", "max_total_tokens": 256, "max_running_requests": 2}
GREEDY = {"temperature": 0, "max_new_tokens": 2}


def test_per_layer_embeddings_need_tokens(tmp_path):
    with Engine(model_path=make_checkpoint(tmp_path, "gemma4_text", **GEMMA4_E), **SETTINGS) as engine:
        with pytest.raises(RequestError, match="per-layer embeddings"):
            engine.generate(input_embeds=[[0.5] * 64], sampling_params=GREEDY)
        assert len(engine.generate("Hi", GREEDY)["output_ids"]) == 2


def test_shared_layers_need_an_earlier_layer_of_their_type(tmp_path):
    make_checkpoint(tmp_path, "gemma4_text", **GEMMA4_E)
    with pytest.raises(StartupError, match="num_kv_shared_layers"):
        Engine(model_path=tmp_path, json_model_override_args={"num_kv_shared_layers": 5}, **SETTINGS)
