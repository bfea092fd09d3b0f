"""What Gemma 4 refuses, and a checkpoint without its processor."""

import pytest
from seeing import Oracle, noise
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


def test_without_a_processor_it_serves_text(tmp_path):
    oracle = Oracle(tmp_path, "gemma4")
    (tmp_path / "preprocessor_config.json").unlink()
    with Engine(model_path=tmp_path, **SETTINGS) as engine:
        assert engine.generate("Hi", GREEDY)["output_ids"] == oracle.generate(oracle.process("Hi"), 2)[0]
        with pytest.raises(RequestError, match="image_data"):
            engine.generate(oracle.case.image, GREEDY, image_data=noise(0, 8, 8))
