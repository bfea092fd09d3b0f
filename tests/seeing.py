"""Tiny random checkpoints of the vision families, pictures to show them, and transformers as their oracle."""

import base64
import copy
import io
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load, save_file
from tiny import GEMMA4_E, GEMMA4_EXPERTS, KIMI, LLAMA4, MINISTRAL3, NGRAMS, QWEN4, SHAPE, SPECIALS, randomize_buffers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from radixlm.media.sources import MediaAccess, MediaReader
from radixlm.models.vision.kimi import KimiProcessor
from radixlm.models.vision.llama4 import Llama4Processor

MARKERS = [
    *("<image>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>", "<|python_tag|>"),
    *("<|image>", "<image|>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    "<|image|>",  # the last, and so outside the vocabulary, as in Llama 3.2
]
LLAMA4_MARKERS = [f"<|{name}|>" for name in ("image", "image_start", "patch", "image_end")]  # from 258 on
LLAMA4_MARKERS += ["<|tile_x_separator|>", "<|tile_y_separator|>"]
KIMI_MARKERS = [f"<|media_{name}|>" for name in ("pad", "begin", "content", "end")]
IDS = {token: 258 + index for index, token in enumerate(MARKERS)}
TEXT = SHAPE | {"vocab_size": IDS["<|image|>"], "max_position_embeddings": 2048}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 4}
CLIP, SIGLIP = TOWER | {"model_type": "clip_vision_model"}, TOWER | {"model_type": "siglip_vision_model"}
SIGLIP |= {"vision_use_head": False}
CROPPED = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
SQUARE = {"size": {"height": 16, "width": 16}}
GRIDS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32], [48, 16]]}
# Like SmolVLM's and LLaVA's, it shows nothing of content that is a string.
PARTS_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'video' %}<video>"
    "{% elif part.type == 'text' %}{{ part.text }}|{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class Case:
    name: str  # in transformers' class names
    config: dict
    images: dict  # the image processor's settings
    image: str = "<image>"
    video: str | None = None
    processor: dict = field(default_factory=dict)
    images_like: tuple | None = None  # the model type and name of the image processor, if it is another's
    model_type: str | None = None  # if that is not the case's name
    markers: list = field(default_factory=lambda: MARKERS)


def _idefics(name):
    config = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER, "scale_factor": 2}
    images = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    return Case(
        name, config | {"image_token_id": IDS["<image>"], "pad_token_id": 0}, images, processor={"image_seq_len": 4}
    )


def _llava(name, text, config, images, **rest):
    config = {
        "text_config": TEXT | {"model_type": text},
        "vision_config": CLIP,
        "image_token_index": IDS["<image>"],
    } | config
    counting = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    return Case(name, config, images, **{"processor": counting} | rest)


def _qwen(name, vision, **text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    tokens = {f"{key}_token_id": IDS[f"<|{key}_pad|>"] for key in ("image", "video")}
    tokens |= {f"{key}_token_id": IDS[f"<|{key}|>"] for key in ("vision_start", "vision_end")}
    config = {
        "text_config": TEXT | {"rope_parameters": rope} | text,
        "vision_config": {"depth": 2, "num_heads": 2, "patch_size": 4} | vision,
    }
    image, video = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    images = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 64 * 20}}
    return Case(name, config | tokens, images, image, video, images_like=("qwen2_vl", "Qwen2VL"))


def _gemma4(vision, **text):
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "position_embedding_size": 256}
    size = {"vocab_size": len(IDS) + 258, "vocab_size_per_layer_input": len(IDS) + 258, "pad_token_id": 3}
    config = {"text_config": TEXT | text | size | {"sliding_window": 80}, "vision_config": tower | vision}
    config |= {"image_token_id": IDS["<|image|>"], "tie_word_embeddings": False}
    return Case("Gemma4", config, {"patch_size": 2, "max_soft_tokens": 70}, "<|image|>", model_type="gemma4")


WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN4_TEXT = QWEN4 | NGRAMS | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}
VIDEO_TOKEN = {"video_token_index": IDS["<video>"]}
CASES = {
    "idefics3": _idefics("Idefics3"),
    "smolvlm": _idefics("SmolVLM"),
    "llava": _llava("Llava", "llama", {}, CROPPED),
    "llava_next": _llava("LlavaNext", "mistral", GRIDS, CROPPED | GRIDS),
    "llava_next_video": _llava(
        "LlavaNextVideo",
        "llama",
        GRIDS | VIDEO_TOKEN,
        CROPPED | GRIDS,
        video="<video>",
        images_like=("llava_next", "LlavaNext"),
    ),
    "llava_onevision": _llava(
        "LlavaOnevision",
        "qwen2",
        GRIDS | VIDEO_TOKEN | {"vision_config": SIGLIP, "vision_aspect_ratio": "anyres_max_2"},
        SQUARE | GRIDS,
        video="<video>",
        processor={
            "num_image_tokens": 16,
            "vision_feature_select_strategy": "full",
            "vision_aspect_ratio": "anyres_max_2",
        },
    ),
    "qwen2_vl": _qwen("Qwen2VL", {"embed_dim": 32, "hidden_size": 64}),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VL", WIDTHS | {"window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    ),
    "qwen3_vl": _qwen(
        "Qwen3VL", WIDTHS | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}, num_hidden_layers=3
    ),
    "qwen3_vl_moe": _qwen(
        "Qwen3VL", WIDTHS | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}, **QWEN_EXPERTS
    ),
    "mistral3": Case(
        "Pixtral",
        {
            "text_config": TEXT | MINISTRAL3 | {"model_type": "ministral3", "max_position_embeddings": 512},
            "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 32},
            "image_token_index": IDS["[IMG]"],
            "tie_word_embeddings": False,
        },
        {"size": {"longest_edge": 32}, "patch_size": 4},
        "[IMG]",
        images_like=("pixtral", "Pixtral"),
    ),
    "qwen3_5": _qwen("Qwen3VL", WIDTHS | {"num_position_embeddings": 16}, **HYBRID),
    "qwen4_exp": _qwen("Qwen3VL", WIDTHS | {"num_position_embeddings": 16}, **HYBRID | QWEN4_TEXT),
    "gemma3": Case(
        "Gemma3",
        {
            "text_config": TEXT
            | {
                "sliding_window": 24,
                "layer_types": ["sliding_attention", "full_attention"],
                "query_pre_attn_scalar": 16,
            },
            "vision_config": TOWER | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
            "image_token_index": IDS["<image_soft_token>"],
            "boi_token_index": IDS["<start_of_image>"],
            "eoi_token_index": IDS["<end_of_image>"],
        },
        SQUARE,
        "<start_of_image>",
        processor={"image_seq_length": 16},
    ),
    "gemma4": _gemma4({"standardize": True}, **GEMMA4_EXPERTS, use_bidirectional_attention="vision"),
    "gemma4-e": _gemma4({"use_clipped_linears": True}, **GEMMA4_E),
    "llama4": Case(
        "Llama4",
        {
            "text_config": TEXT | LLAMA4,
            "vision_config": TOWER
            | {"intermediate_size": 128}  # four patches
            | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 40),
            "image_token_index": 260,
        },
        SQUARE | {"max_patches": 6},
        "<|image|>",
        markers=LLAMA4_MARKERS,
    ),
    "kimi_k25": Case(
        "Kimi_K25",
        {
            "text_config": TEXT | KIMI | {"model_type": "deepseek_v3"},
            "vision_config": TOWER | {"pos_emb_height": 6, "pos_emb_width": 6},
            "projection_hidden_size": 32,
            "image_token_id": 258,
            "tie_word_embeddings": False,
        },
        {"media_proc_cfg": {"in_patch_limit": 80, "patch_size": 4, "patch_limit_on_one_side": 512}},  # as published
        "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>",
        markers=KIMI_MARKERS,
    ),
    "mllama": Case(
        "Mllama",
        {
            "text_config": TEXT | {"num_hidden_layers": 5, "cross_attention_layers": [1, 3], "bos_token_id": 256},
            "vision_config": {
                "hidden_size": 32,
                "intermediate_size": 48,
                "num_hidden_layers": 2,
                "num_global_layers": 1,
                "attention_heads": 2,
                "image_size": 16,
                "patch_size": 4,
                "intermediate_layers_indices": [0],
                "vision_output_dim": 64,
            },
            "image_token_index": IDS["<|image|>"],
        },
        SQUARE,
        "<|image|>",
    ),
}


def make_tokenizer(markers=MARKERS, adds_bos=False):
    """One token per byte, and then the special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIALS, *markers])
    bos = "<|python_tag|>" if adds_bos else SPECIALS[0]
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, IDS[bos])])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=bos, eos_token=SPECIALS[1], chat_template=PARTS_ONLY
    )


def _restore_tower_names(path):
    """Published checkpoints have a level that transformers no longer writes."""
    tensors = load(path.read_bytes())
    pattern = re.compile(r"^vision_tower\.(?!vision_model)")
    save_file({pattern.sub("vision_tower.vision_model.", name): value for name, value in tensors.items()}, path)


def _transpose_experts(path, model):
    """As Qwen publishes them."""
    stacks = {name: x.mT.contiguous() for name, x in model.state_dict().items() if ".experts." in name}
    save_file(load(path.read_bytes()) | stacks, path)


def _flatten_config(path):
    """As Qwen publishes it."""
    config = json.loads(path.read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    older = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    path.write_text(json.dumps(text | config | older))


class Oracle:
    """A family's checkpoint, which it writes into `folder`, as transformers runs it."""

    def __init__(self, folder, family, adds_bos=False, **text):
        """`text` changes the language model's config."""
        self.family, self.case, self.folder = family, CASES[family], str(folder)
        torch.manual_seed(0)
        given = json.loads(json.dumps(self.case.config))
        config = AutoConfig.for_model(
            self.case.model_type or family, **given | {"text_config": given["text_config"] | text}
        )
        self.model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
        with torch.no_grad():  # gates and projections may begin at zero, which would hide a fault
            for parameter in self.model.parameters():
                parameter.add_((0.2 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter))
            randomize_buffers(self.model)
        self.model.save_pretrained(folder)
        if family not in (
            "llava_next_video",
            "gemma4",
            "gemma4-e",
            "mistral3",
            "kimi_k25",
        ):  # which keeps the names that transformers saves
            _restore_tower_names(folder / "model.safetensors")
        if family == "qwen3_vl_moe":
            _transpose_experts(folder / "model.safetensors", self.model)
        if family == "qwen2_5_vl":
            _flatten_config(folder / "config.json")
        self.tokenizer = make_tokenizer(self.case.markers, adds_bos)
        self.tokenizer.save_pretrained(folder)
        if family in ("llama4", "kimi_k25"):
            (folder / "preprocessor_config.json").write_text(json.dumps(self.case.images))
            return
        kind, name = self.case.images_like or (config.model_type, self.case.name)
        module = import_module(f"transformers.models.{kind}.image_processing_pil_{kind}")
        self.images = getattr(module, f"{name}ImageProcessorPil")(**json.loads(json.dumps(self.case.images)))
        self.images.save_pretrained(folder)

    def process(self, text, images=(), **options):
        """The inputs that transformers' processor gives."""
        if not images:
            return dict(self.tokenizer([text], return_tensors="pt", return_token_type_ids=False))
        if self.family == "mistral3":
            return self._process_like_pixtral(text, images)
        if self.family in ("llama4", "kimi_k25"):
            return self._process_with_our_pixels(text, images)
        return dict(self._create_processor()(text=[text], images=[list(images)], return_tensors="pt", **options))

    @torch.no_grad()
    def generate(self, inputs, count):
        """So many greedy tokens, and the logprob of each."""
        getattr(self.model, "model", self.model).rope_deltas = None  # Qwen keeps the last prompt's
        greedy = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "max_new_tokens": count}
        out = self.model.generate(**inputs, **greedy, output_logits=True, return_dict_in_generate=True)
        return out.sequences[0, -count:].tolist(), torch.cat(out.logits).log_softmax(-1).max(-1).values.tolist()

    def _process_like_pixtral(self, text, images):
        """transformers' own processor needs torchvision."""
        inputs, (written, *rest) = self.images(images, patch_size=8, return_tensors="pt"), text.split("[IMG]")
        for (height, width), after in zip(inputs["image_sizes"].tolist(), rest, strict=True):
            written += "[IMG_BREAK]".join(["[IMG]" * (width // 8)] * (height // 8)) + "[IMG_END]" + after
        return self.process(written) | dict(inputs)

    def _process_with_our_pixels(self, text, images):
        """Their image processors need torchvision. `test_pillow_processors.py` holds ours against them."""
        if self.family == "llama4":
            pixels, grids = zip(*(Llama4Processor(**SQUARE)(image, 6) for image in images), strict=True)
            split = transformers.Llama4Processor._prompt_split_image
            mark, layouts, rest = "<|image|>", [split(None, grid[::-1], 4) for grid in grids], {}
        else:
            pixels, grids = zip(*(KimiProcessor(patch_size=4)(image, 80) for image in images), strict=True)
            mark, rest = "<|media_pad|>", {"image_grid_thw": torch.tensor([(1, *grid) for grid in grids])}
            layouts = [mark * (len(each) // 4) for each in pixels]
        written = "".join(map("".join, zip(text.split(mark), [*layouts, ""], strict=True)))
        return self.process(written) | rest | {"pixel_values": torch.cat(pixels)}

    def _create_processor(self):
        """Those with a part for video cannot be made without torchvision or num2words, unless that part is let be."""
        base = getattr(transformers, "Idefics3Processor" if self.family == "smolvlm" else f"{self.case.name}Processor")
        kind = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
        tokenizer = copy.deepcopy(self.tokenizer)
        if self.family == "gemma3":
            names = {
                "boi_token": "<start_of_image>",
                "eoi_token": "<end_of_image>",
                "image_token": "<image_soft_token>",
            }
            tokenizer._set_model_specific_special_tokens(names)
        if self.case.name == "Gemma4":
            names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
            tokenizer._set_model_specific_special_tokens(names | dict.fromkeys(("boa_token", "eoa_token"), "<video>"))
            tokenizer.pad_token = tokenizer.eos_token
            return kind(None, self.images, tokenizer, None)
        return kind(image_processor=self.images, tokenizer=tokenizer, **self.case.processor)


def noise(seed, width, height):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def as_file(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def as_uri(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data if isinstance(data, bytes) else as_file(data)).decode()}"


def read_media(item, kind="image", max_bytes=1 << 30, timeout=30, **access):
    return MediaReader(MediaAccess(timeout, **access), max_bytes).read(item, kind, is_alone=False)


def as_video(frames, rate, codec="png", format="mov", pixels="rgb24"):
    """By default, without loss."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pixels
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return file.getvalue()


@contextmanager
def mock_site(routes, tls=None):
    """A server on the loopback. A route is a body, a URL to redirect to, or a function of the handler."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.seen.append(self.path)
            route = routes.get(self.path)
            with suppress(OSError):  # the client may hang up
                if callable(route):
                    return route(self)
                self.send_response(404 if route is None else 302 if isinstance(route, str) else 200)
                self.send_header(
                    *("Location", route) if isinstance(route, str) else ("Content-Length", len(route or b""))
                )
                self.end_headers()
                self.wfile.write(route if isinstance(route, bytes) else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.socket = tls.wrap_socket(site.socket, server_side=True) if tls else site.socket
        site.seen, site.host = [], f"127.0.0.1:{site.server_port}"
        site.url = f"{'https' if tls else 'http'}://{site.host}"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
