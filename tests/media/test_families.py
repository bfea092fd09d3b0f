"""Each vision family against transformers, on a GPU too if there is one."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load, save_file
from seeing import CASES, Oracle, make_tokenizer, noise
from torch import nn

from radixlm import Engine
from radixlm.media import video
from radixlm.model_runner.model_runner import ModelRunner

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
COUNT = 6
GREEDY = {"temperature": 0, "max_new_tokens": COUNT, "ignore_eos": True}


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def start(folder, device="cpu", **settings):
    sizes = {"max_total_tokens": 2048, "max_running_requests": 4, "chunked_prefill_size": 12, "cuda_graph_bs": [4]}
    return Engine(model_path=folder, device=device, dtype="float32", **sizes | settings)


def check(result, oracle, inputs):
    tokens, logprobs = oracle.generate(inputs, COUNT)
    assert result["meta_info"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    assert result["output_ids"] == tokens
    assert [entry[0] for entry in result["meta_info"]["output_token_logprobs"]] == pytest.approx(logprobs, abs=2e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", CASES)
def test_pictures_match_transformers(tmp_path, family, device):
    oracle = Oracle(tmp_path, family)
    mark, wide, tall, small = oracle.case.image, noise(1, 60, 34), noise(2, 34, 60), noise(3, 15, 13)
    opening = f"<|im_start|>Look: {mark} Here is a question that fills a page: "
    batch = [
        (opening + "what is it?", [wide]),
        ("<|im_start|>No picture at all", []),
        (f"<|im_start|>{mark}{mark} and{mark}", [small, tall, wide]),
        (opening + "what is it?", [tall]),
    ]
    with start(tmp_path, device) as engine:
        texts, images = map(list, zip(*batch, strict=True))
        results = engine.generate(texts, GREEDY, image_data=images, return_logprob=True)
        for result, prompt in zip(results, batch, strict=True):
            check(result, oracle, oracle.process(*prompt))

        inputs = oracle.process(opening + "why?", [wide])
        again = engine.generate(opening + "why?", GREEDY, image_data=wide, return_logprob=True)
        check(again, oracle, inputs)
        num_recomputed = 18 + 40 * (family in ("qwen3_5", "qwen4_exp"))  # their states are kept only after the picture
        assert again["meta_info"]["cached_tokens"] >= inputs["input_ids"].shape[1] - num_recomputed > 0
        for ids in inputs["input_ids"][0].tolist(), oracle.tokenizer.encode(opening + "why?"):
            check(engine.generate(None, GREEDY, ids, image_data=wide, return_logprob=True), oracle, inputs)


def test_the_language_model_still_decodes_by_replay(tmp_path, monkeypatch):
    oracle = Oracle(tmp_path, "qwen2_vl")
    with start(tmp_path, chunked_prefill_size=512) as engine:
        calls, compute = [], ModelRunner.compute
        monkeypatch.setattr(ModelRunner, "compute", lambda *given: calls.append(1) or compute(*given))
        engine.generate(oracle.case.image + "?", GREEDY | {"max_new_tokens": 20}, image_data=noise(0, 40, 30))
        assert len(calls) == 2  # the prompt, and one recording


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_retracted_requests_get_their_pictures_back(tmp_path, family):
    oracle = Oracle(tmp_path, family)
    text, images = f"<|im_start|>{oracle.case.image}?", [noise(seed, 30, 30) for seed in range(3)]
    params = GREEDY | {"max_new_tokens": 60}
    with start(tmp_path, max_total_tokens=128, schedule_conservativeness=0) as engine:
        # Once their features are cached, the three start together. Otherwise one may end before the next is encoded.
        engine.generate([text] * 3, GREEDY, image_data=images)
        results = engine.generate([text] * 3, params, image_data=images)
    assert any(result["meta_info"]["num_retractions"] for result in results)
    for result, image in zip(results, images, strict=True):
        assert result["output_ids"] == oracle.generate(oracle.process(text, [image]), 60)[0]


def test_the_published_kimi_takes_an_update_that_leaves_its_tower_alone(tmp_path):
    """Its checkpoint fuses matrices that the tower holds apart."""
    Oracle(tmp_path, "kimi_k25")
    tensors = load((path := tmp_path / "model.safetensors").read_bytes())
    save_file({name.removeprefix("model.").replace("encoder.patch", "patch"): x for name, x in tensors.items()}, path)
    name = "vision_tower.encoder.blocks.1.wqkv.weight"
    with start(tmp_path) as engine:
        assert engine.update_weights_from_disk(str(tmp_path))[0]
        assert "cannot be updated" in engine.update_weights_from_tensor({name: torch.ones(96, 32)})[1]


def test_gemma_shows_crops_if_asked(tmp_path):
    oracle, image = Oracle(tmp_path, "gemma3"), noise(0, 70, 20)
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    with start(tmp_path, mm_process_config={"image": options}) as engine:
        result = engine.generate("<start_of_image>?", GREEDY, image_data=image, return_logprob=True)
    check(result, oracle, oracle.process("<start_of_image>?", [image], **options))
    assert result["meta_info"]["prompt_tokens"] > 4 * 16


def video_inputs(oracle, frames, seconds):
    """What transformers' processors for video give, which need torchvision. The frames need no scaling."""
    images, count, family = oracle.images, len(frames), oracle.family
    pixels = (np.stack(frames) / 255 - np.array(images.image_mean)) / np.array(images.image_std)
    pixels = torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)
    if family.startswith("llava"):
        side = 2 if family == "llava_onevision" else 4 // oracle.model.config.spatial_pool_stride
        text, rest = "<video>" * (count * side**2 + (family == "llava_onevision")), {}
        pixels = pixels[None]
    else:
        steps, rows, columns = count // 2, frames[0].height // 8, frames[0].width // 8
        pixels = (
            pixels.reshape(steps, 2, 3, rows, 2, 4, columns, 2, 4).permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 96)
        )
        text = f"<|vision_start|>{'<|video_pad|>' * rows * columns * steps}<|vision_end|>"
        if family.startswith(("qwen3", "qwen4")):
            step = f"<|vision_start|>{'<|video_pad|>' * rows * columns}<|vision_end|>"
            text = "".join(f"<{(2 * index + 0.5) * seconds:.1f} seconds>{step}" for index in range(steps))
        rest = {"video_grid_thw": torch.tensor([[steps, 2 * rows, 2 * columns]])}
        rest |= {"second_per_grid_ts": torch.tensor([2 * seconds])} if family == "qwen2_5_vl" else {}
    inputs = oracle.process(f"See {text} and say")
    if rest:
        rest["mm_token_type_ids"] = 2 * (inputs["input_ids"] == oracle.model.config.video_token_id).long()
    return inputs | rest | {"pixel_values_videos": pixels}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [family for family, case in CASES.items() if case.video])
def test_video_matches_transformers(tmp_path, monkeypatch, family, device):
    oracle, is_llava = Oracle(tmp_path, family), family.startswith("llava")
    frames = [noise(seed, *(16, 16) if is_llava else (40, 24)) for seed in range(4)]
    # test_files.py has the decoder, so that this runs without PyAV.
    monkeypatch.setattr(video, "decode", lambda *_: video.VideoClip(frames, [0, 0.5, 1, 1.5], 2.0))
    settings = {} if is_llava else {"mm_process_config": {"video": {"max_pixels": 40 * 24}}}
    if family == "llava_next_video":
        settings["json_model_override_args"] = {"mm_spatial_pool_stride": 4}
        oracle.model.config.spatial_pool_stride = 4
        oracle.model.model.vision_resampler.pool = torch.nn.AvgPool2d(4)
    inputs, text = video_inputs(oracle, frames, 0.5), f"See {oracle.case.video} and say"
    with start(tmp_path, device, **settings) as engine:
        check(engine.generate(text, GREEDY, video_data=b"clip", return_logprob=True), oracle, inputs)
        again = engine.generate(None, GREEDY, oracle.tokenizer.encode(text), video_data=b"clip", return_logprob=True)
        check(again, oracle, inputs)
        assert again["meta_info"]["cached_tokens"] >= inputs["input_ids"].shape[1] - 16


ORIGINALS = {
    "llava": ("LlavaLlamaForCausalLM", {"image_aspect_ratio": "pad"}),
    "yi": ("LlavaLlamaForCausalLM", {"image_aspect_ratio": "pad", "mm_projector_type": "mlp2x_gelu_Norm"}),
    "llava_next": ("LlavaMistralForCausalLM", {"model_type": "llava_mistral", "image_aspect_ratio": "anyres"}),
    "llava_onevision": ("LlavaQwenForCausalLM", {"image_aspect_ratio": "anyres_max_2"}),
}


def publish_as_original(oracle, folder, architecture, fields):
    """A flat config, and the tower in a folder of its own; for NeXT and OneVision, among the weights too."""
    model, config, tower = oracle.model, oracle.model.config, folder / "vit"
    state = {f"model.{name}": value for name, value in model.model.language_model.state_dict().items()}
    state["lm_head.weight"] = model.lm_head.weight.clone()
    for name, value in model.model.multi_modal_projector.state_dict().items():
        state["model.mm_projector." + name.replace("linear_1", "0").replace("linear_2", "2")] = value
    seeing = {
        f"vision_model.{name.removeprefix('vision_model.')}": value
        for name, value in model.model.vision_tower.state_dict().items()
    }
    vision = config.vision_config.to_dict()
    if hasattr(model.model, "image_newline"):
        state |= {f"model.vision_tower.vision_tower.{name}": value for name, value in seeing.items()}
        state["model.image_newline"] = model.model.image_newline
        seeing = {}
        vision["num_hidden_layers"] += config.vision_feature_layer + 2  # OneVision drops its last
        fields = fields | {"mm_patch_merge_type": "spatial_unpad", "image_grid_pinpoints": config.image_grid_pinpoints}
    oracle.images.save_pretrained(tower)
    save_file(seeing, tower / "model.safetensors")
    save_file(state, folder / "model.safetensors")
    (tower / "config.json").write_text(
        json.dumps({"model_type": vision["model_type"].split("_")[0], "vision_config": vision})
    )
    own = {
        "model_type": "llava",
        "architectures": [architecture],
        "mm_projector_type": "mlp2x_gelu",
        "mm_vision_select_layer": -2,
    }
    own["mm_vision_tower"] = "./vit" if seeing else str(tower)
    (folder / "config.json").write_text(json.dumps(config.text_config.to_dict() | own | fields))
    make_tokenizer(markers=[]).save_pretrained(folder)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ORIGINALS)
def test_original_checkpoints_match_their_ports(tmp_path, name, device):
    oracle, image = Oracle(tmp_path / "port", "llava" if name == "yi" else name), noise(0, 60, 34)
    oracle.images.do_pad = True
    if name == "yi":
        layers = nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64)
        oracle.model.model.multi_modal_projector = nn.Sequential(*layers)
    publish_as_original(oracle, tmp_path, *ORIGINALS[name])
    text = f"Look: {'<image_placeholder>' if name == 'yi' else '<image>'}\nwhat is it?"
    with start(tmp_path, device) as engine:
        for _ in range(2):
            result = engine.generate(text, GREEDY, image_data=image, return_logprob=True)
            check(result, oracle, oracle.process("Look: <image>\nwhat is it?", [image]))
        assert result["meta_info"]["cached_tokens"] >= 16
