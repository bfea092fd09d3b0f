"""Transcribes recordings with radixlm and with transformers, and compares their words and their speed.

    python benchmarks/transcription.py openai/whisper-base a.wav b.m4a

A text file beside a recording, such as a.txt, is what was said. Both decode greedily in float32, and detect the
language. A recording of over 30 s has timestamps, and transformers takes it through its own long-form decoding.
"""

import argparse
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from radixlm import Engine
from radixlm.media import audio


def count_word_errors(text: str, reference: str) -> str:
    """The edit distance in words, without case or punctuation, out of the reference's words."""
    words, wanted = (re.findall(r"[\w']+", each.lower().replace("\u2019", "'")) for each in (text, reference))
    row = list(range(len(wanted) + 1))
    for word in words:
        above, row = row, [row[0] + 1]
        for index, other in enumerate(wanted):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return f"{row[-1]}/{len(wanted)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", type=Path)
    options = parser.parse_args()
    model = WhisperForConditionalGeneration.from_pretrained(options.model).float()
    processor = WhisperProcessor.from_pretrained(options.model)

    with Engine(model_path=options.model, device="cpu", dtype="float32") as engine:
        engine.transcribe(options.files[0])
        for path in options.files:
            samples = np.frombuffer(audio.decode(path.read_bytes()), "<i2") / 2**15
            is_long = len(samples) > 30 * audio.SAMPLE_RATE
            engine.flush_cache()
            began = time.process_time()
            ours = engine.transcribe(path, timestamps=False)
            between = time.process_time()
            long = {"truncation": False, "padding": "longest", "return_attention_mask": True} if is_long else {}
            inputs = processor(samples, sampling_rate=audio.SAMPLE_RATE, return_tensors="pt", **long)
            tokens = model.generate(**inputs, return_timestamps=is_long)
            theirs, ended = processor.decode(tokens[0], skip_special_tokens=True).strip(), time.process_time()
            print(f"{path.name}: {ours['duration']:.0f} s of {ours['language']}")
            print(f"  CPU seconds: radixlm {between - began:.1f}, transformers {ended - between:.1f}")
            print(
                f"  same text: {ours['text'] == theirs}; words that differ: {count_word_errors(ours['text'], theirs)}"
            )
            if (said := path.with_suffix(".txt")).is_file():
                errors = [count_word_errors(each, said.read_text(encoding="utf-8")) for each in (ours["text"], theirs)]
                print(f"  word errors: radixlm {errors[0]}, transformers {errors[1]}")
        engine.flush_cache()
        began = time.process_time()
        with ThreadPoolExecutor(len(options.files)) as threads:
            list(threads.map(lambda path: engine.transcribe(path, timestamps=False), options.files))
        print(f"All at once: {time.process_time() - began:.1f} CPU seconds")


if __name__ == "__main__":
    main()
