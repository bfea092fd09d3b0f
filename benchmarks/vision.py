"""Pictures, against transformers' `generate`.

    python benchmarks/vision.py gpu    64 questions over 8 pictures, on Qwen2-VL-2B's shape with random weights
    python benchmarks/vision.py cpu    a first and a second question about one picture, on SmolVLM-256M

The first needs no network. Each side is warmed up on other pictures before it is timed.
"""

import argparse
import io
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Qwen2VLConfig
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from radixlm import Engine

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = {"vocab_size": 151936, "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
TEXT |= {"num_attention_heads": 12, "num_key_value_heads": 2}
TEXT["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
VISION = {"hidden_size": 1536, "embed_dim": 1280, "depth": 32}
SIDE, NUM_PICTURES, NUM_QUESTIONS, QUESTION_TOKENS, ANSWER_TOKENS = 896, 8, 8, 24, 64


def photograph(seed, side):
    blots = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8))
    file = io.BytesIO()
    blots.resize((side, side)).save(file, "JPEG")
    return file.getvalue()


def timed(work, *arguments):
    began = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - began, result


def throughput(device="cuda"):
    config = Qwen2VLConfig(text_config=TEXT, vision_config=VISION, tie_word_embeddings=True)
    config.architectures = ["Qwen2VLForConditionalGeneration"]
    processor, rng = Qwen2VLImageProcessorPil(), random.Random(0)

    def make_round(seed):
        """A file for each question, and its ids with the picture's placeholders in them."""
        files = [photograph(seed + index, SIDE) for index in range(NUM_PICTURES)] * NUM_QUESTIONS
        picture = [
            config.vision_start_token_id,
            *[config.image_token_id] * (SIDE // 28) ** 2,
            config.vision_end_token_id,
        ]
        return files, [picture + rng.sample(range(1000), QUESTION_TOKENS) for _ in files]

    def ours(files, prompts):
        params = {"temperature": 0, "max_new_tokens": ANSWER_TOKENS, "ignore_eos": True}
        return sum(len(result["output_ids"]) for result in engine.generate(None, params, prompts, image_data=files))

    def preprocess(files, prompts):
        inputs = dict(processor([Image.open(io.BytesIO(file)) for file in files], return_tensors="pt"))
        ids = torch.tensor(prompts)
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs["mm_token_type_ids"] = (ids == config.image_token_id).long()
        return {name: value.to(device) for name, value in inputs.items()}

    def theirs(inputs, count):
        out = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None, pad_token_id=0)
        return out[:, inputs["input_ids"].shape[1] :].cpu().numel()

    rounds = make_round(0), make_round(100)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        processor.save_pretrained(folder)
        sizes = {"max_total_tokens": 1 << 17, "max_running_requests": 64, "cuda_graph_bs": [8, 16, 32, 64]}
        with Engine(model_path=folder, device=device, load_format="dummy", skip_tokenizer_init=True, **sizes) as engine:
            ours(*rounds[0])
            seconds, count = timed(ours, *rounds[1])
    print(f"radixlm, from the files: {count} tokens in {seconds:.2f} s, {count / seconds:.0f} a second", flush=True)

    with torch.device(device):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    preparing, inputs = timed(preprocess, *rounds[1])
    first, _ = timed(theirs, inputs, ANSWER_TOKENS)  # it caches no picture, so the same ones can warm it up
    running, their_count = timed(theirs, inputs, ANSWER_TOKENS)
    assert their_count == count
    running = min(first, running)
    for name, total in ("from the files", preparing + running), ("`generate` alone", running):
        print(f"transformers, {name}: {total:.2f} s, {count / total:.0f} a second; radixlm is {total / seconds:.1f}x")


def latency(detail):
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    files = [photograph(seed, 512) for seed in range(3)]

    def render(question):
        content = [{"type": "image"}, {"type": "text", "text": question}]
        return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def ours(file, question, detail):
        params = {"temperature": 0, "max_new_tokens": 1}
        return engine.generate(render(question), params, image_data={"url": file, "detail": detail})

    def theirs(file, question, detail):
        image, splits = Image.open(io.BytesIO(file)), detail != "low"
        inputs = processor(text=render(question), images=[image], do_image_splitting=splits, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1].item()

    with Engine(model_path=SMOLVLM, device="cpu", max_total_tokens=4096) as engine, ThreadPoolExecutor(1) as thread:
        ours(files[0], "What is this?", "low")
        first, result = timed(ours, files[1], "Describe this picture.", detail)
        second, _ = timed(ours, files[1], "Which colours does it have?", detail)
        print(f"radixlm, {result['meta_info']['prompt_tokens']} prompt tokens: the first token after {first:.2f} s")
        print(f"radixlm, a second question: after {second:.3f} s, {first / second:.0f} times sooner", flush=True)

        stream = engine.generate("Once", {"max_new_tokens": 2000, "ignore_eos": True}, stream=True)
        next(stream)
        asked, gaps = thread.submit(ours, files[2], "What is this?", "low"), []
        while not asked.done():
            gaps.append(timed(next, stream, None)[0])
        stream.close()
        print(f"a stream beside one tile: {len(gaps)} events in {sum(gaps):.2f} s, at most {max(gaps):.2f} s apart")

    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    theirs(files[0], "What is this?", "low")
    seconds, token = timed(theirs, files[1], "Describe this picture.", detail)
    agreement = "the same" if [token] == result["output_ids"] else "ANOTHER"
    print(f"transformers: {agreement} first token after {seconds:.2f} s; radixlm is {seconds / first:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["gpu", "cpu"])
    parser.add_argument("--detail", choices=["auto", "low"], default="auto", help="on the CPU: 17 tiles, or one")
    options = parser.parse_args()
    throughput() if options.device == "gpu" else latency(options.detail)
