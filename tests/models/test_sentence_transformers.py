"""sentence-transformers' files are followed as that library follows them, or refused."""

import json

import numpy as np
import pytest
import torch
from pooled import edit_config, write_json, write_model, write_modules, write_tokenizer
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from radixlm import Engine, RequestError, StartupError

TEXTS = ["Hi", "", "A Text In Mixed Case", "long enough to be cut " * 40]
PAIRS = [["Who?", "Nobody"], ["a long query " * 9, "short"], ["short", "a long document " * 40]]
SMALL = {"dtype": "float32", "max_total_tokens": 1024}


def library():
    return pytest.importorskip("sentence_transformers")


def vectors(results):
    return np.array([result["embedding"] for result in results])


def write_dense(folder, num_inputs, num_outputs, activation, **fields):
    config = {"in_features": num_inputs, "out_features": num_outputs, "activation_function": activation, **fields}
    write_json(folder / "config.json", config)
    layer = torch.nn.Linear(num_inputs, num_outputs, bias=fields.get("bias", True))
    save_file({f"linear.{name}": value for name, value in layer.state_dict().items()}, folder / "model.safetensors")


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path, AutoModel, "bert")
    write_tokenizer(tmp_path)
    write_modules(tmp_path, "Dense", "Dense", "Normalize", pooling_mode_mean_tokens=True, pooling_mode_max_tokens=True)
    write_dense(tmp_path / "2_Dense", 128, 24, "torch.nn.modules.activation.Tanh")
    write_dense(tmp_path / "3_Dense", 24, 10, "torch.nn.modules.linear.Identity", bias=False)
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 32, "do_lower_case": True})
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"q": "Q: "}, "default_prompt_name": "q"})
    return tmp_path


@pytest.mark.slow
def test_modules_in_the_older_spelling_and_as_saved_today(folder):
    model = library().SentenceTransformer(str(folder), device="cpu")
    model.save(str(folder / "again"), create_model_card=False)
    for path in folder, folder / "again":
        with Engine(model_path=path, allow_auto_truncate=True, **SMALL) as engine:
            np.testing.assert_allclose(vectors(engine.encode(TEXTS)), model.encode(TEXTS), atol=1e-5)
            shortened = model.encode(TEXTS, truncate_dim=4, normalize_embeddings=True)
            np.testing.assert_allclose(vectors(engine.encode(TEXTS, dimensions=4)), shortened, atol=1e-5)


def test_modules_apply_in_order_and_bound_the_length(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder).requires_grad_(False)
    first, second = torch.nn.Linear(128, 24), torch.nn.Linear(24, 10, bias=False)
    (folder / "2_Dense" / "model.safetensors").unlink()
    torch.save(first.state_dict(prefix="linear."), folder / "2_Dense" / "pytorch_model.bin")
    save_file(second.state_dict(prefix="linear."), folder / "3_Dense" / "model.safetensors")
    x = model(**tokenizer("q: hello", return_tensors="pt")).last_hidden_state[0]
    expected = second(first(torch.cat([x.amax(0), x.mean(0)])).tanh()).detach()

    with Engine(model_path=folder, **SMALL) as engine:
        assert engine.encode("HELLO")["embedding"] == pytest.approx((expected / expected.norm()).tolist(), abs=1e-5)
        assert engine.encode("x" * 28)["meta_info"]["prompt_tokens"] == 32
        with pytest.raises(RequestError, match=r"too long: 33 tokens > 32"):
            engine.encode("x" * 29)
    with Engine(model_path=folder, context_length=40, **SMALL) as engine:
        assert engine.encode("x" * 29)["meta_info"]["prompt_tokens"] == 33


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", {"include_prompt": False}, "default prompt"),
        ("2_Dense/config.json", {"activation_function": "their.module.Tanh"}, "their.module"),
        ("2_Dense/config.json", {"in_features": 64}, "in_features"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "message"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "LSTM"),
        ("modules.json", {"type": "their.Normalize"}, "their.Normalize"),
        ("modules.json", {"path": "../elsewhere"}, "path"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
    ],
)
def test_what_is_not_implemented_is_refused(folder, name, fields, cause):
    content = json.loads((folder / name).read_text())
    (content[-1] if isinstance(content, list) else content).update(fields)
    write_json(folder / name, content)
    with pytest.raises(StartupError, match=cause):
        Engine(model_path=folder, skip_tokenizer_init=True)


def test_two_way_attention_is_refused_in_a_window_that_would_show(tmp_path):
    write_model(tmp_path, AutoModel, "mistral", sliding_window=24, is_causal=False)
    with pytest.raises(StartupError, match="--context-length to 24"):
        Engine(model_path=tmp_path, skip_tokenizer_init=True)


@pytest.mark.parametrize("activation", [None, "torch.nn.modules.activation.Sigmoid"])
def test_a_cross_encoder_sees_segments_and_pairs_are_cut_as_transformers_cuts_them(tmp_path, activation):
    model = write_model(tmp_path, AutoModelForSequenceClassification, "bert", num_labels=1)
    edit_config(tmp_path, sbert_ce_default_activation_function=activation)
    inputs = write_tokenizer(tmp_path)(PAIRS, padding=True, truncation=True, max_length=66, return_tensors="pt")
    logits = model(**inputs).logits[:, 0]
    with Engine(model_path=tmp_path, allow_auto_truncate=True, **SMALL) as engine:
        np.testing.assert_allclose(vectors(engine.rerank(PAIRS)), logits.sigmoid() if activation else logits, atol=1e-5)


def compare(name, ours, **references):
    for source, theirs in references.items():
        print(f"{name} against {source}: largest error {np.abs(ours - np.asarray(theirs)).max():.1e}")
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_a_published_embedder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [*TEXTS, "Übermorgen fährt der Zug nach 東京.", "This one is cut at 256 tokens. " * 40]
    theirs = library().SentenceTransformer(name, device="cpu").encode(texts, batch_size=1)
    with Engine(model_path=name, allow_auto_truncate=True, **SMALL) as engine:
        ours = vectors(engine.encode(texts))
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    inputs = (tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in texts)
    means = torch.cat([model(**each).last_hidden_state.mean(dim=1) for each in inputs])
    compare(name, ours, sentence_transformers=theirs, transformers=torch.nn.functional.normalize(means))


@pytest.mark.slow
@torch.no_grad()
def test_a_published_cross_encoder():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    pairs = [[query, "Berlin has 3.7 million inhabitants."], [query, "This one is cut at 512 tokens. " * 70], *PAIRS]
    theirs = library().CrossEncoder(name, device="cpu").predict(pairs, batch_size=1)
    with Engine(model_path=name, allow_auto_truncate=True, **SMALL) as engine:
        ours = vectors(engine.rerank(pairs))
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSequenceClassification.from_pretrained(name)
    logits = [model(**tokenizer(*pair, truncation=True, return_tensors="pt")).logits.item() for pair in pairs]
    compare(name, ours, sentence_transformers=theirs, transformers=logits)
