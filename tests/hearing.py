"""A tiny random Whisper, recordings in the formats that phones write, and transformers as the oracle."""

import io
from pathlib import Path

import av
import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    GenerationConfig,
    PreTrainedTokenizerFast,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

RATE = 16000
WINDOW_SECONDS = 4
NAMES = "endoftext startoftranscript en de fr translate transcribe startoflm startofprev nospeech notimestamps"
IDS = {name: 256 + index for index, name in enumerate(NAMES.split())}
ZERO = IDS["notimestamps"] + 1  # the first timestamp
# Piper's en_US-ljspeech-medium voice reads the first sentence of Pride and Prejudice.
SENTENCE = Path(__file__).parent / "media" / "sentence.ogg"


def make_whisper(folder):
    """Returns transformers' model. Its encoder and decoder differ in depth and heads, as distilled ones do."""
    torch.manual_seed(0)
    ends = dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"), IDS["endoftext"])
    ends |= {"decoder_start_token_id": IDS["startoftranscript"], "begin_suppress_tokens": [220, IDS["endoftext"]]}
    ends["suppress_tokens"] = [*range(0, 256, 3), *range(IDS["startoftranscript"], IDS["notimestamps"])]
    shape = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 96}
    shape |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "max_target_positions": 24}
    positions = 50 * WINDOW_SECONDS
    config = WhisperConfig(
        vocab_size=ZERO + positions + 1, max_source_positions=positions, init_std=0.3, **shape, **ends
    )
    model = WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.generation_config = GenerationConfig(
        **ends,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": IDS[code] for code in ("en", "de", "fr")},
        task_to_id={task: IDS[task] for task in ("transcribe", "translate")},
        no_timestamps_token_id=IDS["notimestamps"],
        prev_sot_token_id=IDS["startofprev"],
        max_initial_timestamp_index=50,
        max_length=24,
    )
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in IDS])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model


def tones(seed, seconds, rate=RATE):
    """16-bit samples of a few tones that swell and fade."""
    rng, times = np.random.default_rng(seed), np.arange(int(seconds * rate)) / rate
    waves = [np.sin(2 * np.pi * rng.uniform(200, 1800) * times) * np.sin(rng.uniform(1, 9) * times) for _ in range(3)]
    return (8000 * sum(waves)).astype("<i2")


def record(samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono", **settings):
    """A file of these samples, which are at `RATE`."""
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout, **settings)
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.rate = RATE
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def spectrogram(model, samples):
    length = model.config.max_source_positions * 320
    extractor = WhisperFeatureExtractor(model.config.num_mel_bins)
    return extractor(samples / 2**15, sampling_rate=RATE, max_length=length, return_tensors="pt").input_features


def expect_tokens(model, samples, **options):
    """What transformers writes for one window."""
    return model.generate(spectrogram(model, samples), force_unique_generate_call=True, **options)[0].tolist()
