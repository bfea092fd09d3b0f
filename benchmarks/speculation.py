"""What speculative decoding gains, and what it costs when it cannot gain.

    python benchmarks/speculation.py editing              NGRAM on text to edit, and when its drafts fail
    python benchmarks/speculation.py chat question.jsonl  a small model drafting for a larger one, on MT-Bench
    python benchmarks/speculation.py steps FOLDER         on a GPU, with random weights: a step's cost

FOLDER needs only a config, such as `make_checkpoint.py Llama-3.1-8B FOLDER --no-weights` writes. Each measurement
alternates between an engine without speculation and one with it, since a machine's speed drifts.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from transformers import AutoTokenizer

from radixlm import Engine

LARGE, SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"temperature": 0}
NOISE = {"temperature": 100.0, "ignore_eos": True}  # the seed alone decides, and nothing repeats

CODE = '''def summarize(data):
    """Return the count, mean and spread of the readings that are valid."""
    valid = [reading for reading in data if reading is not None and reading >= 0]
    if not valid:
        raise ValueError("there are no valid readings")
    count = len(valid)
    mean = sum(valid) / count
    variance = sum((reading - mean) ** 2 for reading in valid) / count
    return {"count": count, "dropped": len(data) - count, "mean": mean, "spread": variance**0.5}
'''
NOTICE = (
    "The libary will be closed on Monday for repairs to the roof. Books that are due on that day can be returned on "
    "Tuesday without a fine. The reading room on the second floor will stay closed untill the end of the month, and "
    "the newspapers that are usualy kept there have been moved to the hall by the main entrance. Members who have "
    "reserved a desk will recieve a message with the number of their new one. We thank you for your patience."
)
CONFIG = json.dumps(
    {
        "service": "billing",
        "port": 8080,
        "database": {"host": "db.internal", "name": "invoices", "pool_size": 20, "timeout_seconds": 30},
        "logging": {"level": "info", "format": "json", "destination": "/var/log/billing.log"},
        "features": ["retries", "currency_conversion", "monthly_reports"],
    },
    indent=2,
)
EDITS = [
    f"```python\n{CODE}```\nRename the parameter `data` to `readings`. Reply with the whole function.",
    f"Correct the spelling in this text. Reply with the whole corrected text.\n\n{NOTICE}",
    f"```json\n{CONFIG}\n```\nChange the port to 9090. Reply with the whole JSON file.",
]


def measure(engine, prompts, params):
    """Seconds from the first token to the last, the longest pause among them, and the results."""
    results, times = {}, []
    gc.freeze()  # as a server does: a full collection walks all of PyTorch, for 0.3 s or more
    for result in engine.generate(input_ids=prompts, sampling_params=params, stream=True):
        results[result["index"]] = result
        times.append(time.perf_counter())
    return times[-1] - times[0], max(b - a for a, b in pairwise(times)), [results[index] for index in sorted(results)]


def count_steps(results):
    return sum(r["meta_info"].get("spec_verify_ct", r["meta_info"]["completion_tokens"] - 1) for r in results)


def compare(name, plain, drafting, jobs):
    """`jobs` are pairs of prompts and sampling parameters."""
    runs = [[measure(engine, *job) for engine in (plain, drafting)] for job in jobs]
    sides = list(zip(*runs, strict=True))
    before, after = (sum(seconds for seconds, _, _ in side) for side in sides)
    expected, results = ([r for _, _, some in side for r in some] for side in sides)
    rates = [sum(len(r["output_ids"]) - 1 for r in some) / t for some, t in ((expected, before), (results, after))]
    num_same = sum(a["output_ids"] == b["output_ids"] for a, b in zip(expected, results, strict=True))
    steps = before / count_steps(expected), after / count_steps(results)
    print(
        f"{name:34} {rates[0]:7.1f} -> {rates[1]:7.1f} tokens/s, {rates[1] / rates[0]:.3f} times; "
        f"{rates[1] * steps[1]:.2f} tokens in a step that costs {steps[1] / steps[0]:.3f}; "
        f"{num_same} of {len(results)} replies the same",
    )
    each = (", ".join(f"{1e3 * seconds:.0f} ({1e3 * pause:.0f})" for seconds, pause, _ in side) for side in sides)
    print(f"{'':34} ms a run (longest pause): " + " -> ".join(each), flush=True)


def start(stack, model, **settings):
    settings = {"max_total_tokens": 4096, "context_length": 2048, "log_level": "warning"} | settings
    engine = stack.enter_context(Engine(model_path=model, **settings))
    measure(engine, [[1, 2, 3]], NOISE | {"max_new_tokens": 4})
    return engine


def start_both(stack, model, **drafter):
    """Overlap gains nothing on a CPU. It delays the first token by a step, which would flatter the plain engine."""
    return start(stack, model, device="cpu", disable_overlap_schedule=True), start(
        stack, model, device="cpu", **drafter
    )


def chat(tokenizer, text):
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]


def random_jobs(num_jobs, batch_size, params):
    rng = random.Random(batch_size)
    return [
        (
            [[rng.randrange(1000, 20000) for _ in range(8)] for _ in range(batch_size)],
            [params | {"sampling_seed": rng.randrange(1 << 30)} for _ in range(batch_size)],
        )
        for _ in range(num_jobs)
    ]


def run_editing(stack, args):
    plain, drafting = start_both(stack, args.model, speculative_algorithm="NGRAM")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    jobs = [([chat(tokenizer, text)], GREEDY | {"max_new_tokens": 160}) for text in EDITS]
    compare("NGRAM, editing", plain, drafting, jobs)
    if not args.quick:
        compare("NGRAM, nothing repeats", plain, drafting, random_jobs(8, 1, NOISE | {"max_new_tokens": 40}))
        compare("NGRAM, batch of 32", plain, drafting, random_jobs(3, 32, NOISE | {"max_new_tokens": 16}))


def run_chat(stack, args):
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": args.draft_model}
    plain, drafting = start_both(stack, args.model, **drafter)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    questions = [json.loads(line)["turns"][0] for line in args.questions.read_text().splitlines()]
    prompts = [[chat(tokenizer, text)] for text in questions[:: 40 if args.quick else 10]]  # one of each category
    compare("STANDALONE, MT-Bench", plain, drafting, [(some, GREEDY | {"max_new_tokens": 96}) for some in prompts])
    # The model is biased towards tokens that the drafter has no reason to choose.
    failing = NOISE | {"temperature": 1.0, "max_new_tokens": 64, "logit_bias": {str(i): 100 for i in range(300, 400)}}
    for job in random_jobs(1 if args.quick else 2, 1, failing):  # while it finds that out
        measure(drafting, *job)
    compare("STANDALONE, drafts fail", plain, drafting, random_jobs(1 if args.quick else 6, 1, failing))


def run_steps(stack, args):
    shared = {"load_format": "dummy", "skip_tokenizer_init": True, "max_total_tokens": 1 << 15}
    shared |= {"max_running_requests": args.batch_size, "chunked_prefill_size": 2048, "speculative_num_steps": 4}
    engines = {"NGRAM": start(stack, args.folder, **shared, speculative_algorithm="NGRAM")}
    plain = start(stack, args.folder, **shared)
    if args.head:
        head = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = json.loads((args.folder / "config.json").read_text())
        own = {
            "num_hidden_layers": 1,
            "draft_vocab_size": min(32000, config["vocab_size"]),
            "tie_word_embeddings": False,
        }
        (head / "config.json").write_text(json.dumps(config | own))
        engines["EAGLE3"] = start(
            stack, args.folder, **shared, speculative_algorithm="EAGLE3", speculative_draft_model_path=head
        )

    for engine in plain, *engines.values():
        measure(engine, *random_jobs(1, args.batch_size, NOISE | {"max_new_tokens": 4})[0])

    began = time.perf_counter()
    repeated = [([list(range(1000, 1512))], NOISE | {"max_new_tokens": 128, "sampling_seed": 1})]
    measure(engines["NGRAM"], *repeated[0])  # the second time, it drafts from this reply
    compare("NGRAM, 4 drafts a step", plain, engines["NGRAM"], repeated)
    for name, engine in engines.items():
        failing = NOISE if name == "NGRAM" else GREEDY | {"ignore_eos": True}
        if name != "NGRAM":  # while it finds out that its drafts fail
            measure(engine, *random_jobs(1, 4, failing | {"max_new_tokens": 32})[0])
        compare(f"{name}, drafts fail", plain, engine, random_jobs(1, 1, failing | {"max_new_tokens": 96}))
        full = random_jobs(3, args.batch_size, failing | {"max_new_tokens": 32})[1:]  # the first is cached
        compare(f"{name}, batch of {args.batch_size}", plain, engine, full)
    print(f"Measured in {time.perf_counter() - began:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    editing, talking, steps = (commands.add_parser(name) for name in ("editing", "chat", "steps"))
    for command, run in (editing, run_editing), (talking, run_chat), (steps, run_steps):
        command.set_defaults(run=run)
    for command in editing, talking:
        command.add_argument("--model", default=LARGE)
        command.add_argument("--quick", action="store_true", help="measure less")
    talking.add_argument("questions", type=Path, help="MT-Bench's question.jsonl")
    talking.add_argument("--draft-model", default=SMALL)
    steps.add_argument("folder", type=Path)
    steps.add_argument("--batch-size", type=int, default=256)
    steps.add_argument("--head", action="store_true", help="also measure an EAGLE3 head, in a third engine")
    args = parser.parse_args()
    with ExitStack() as stack:
        args.run(stack, args)


if __name__ == "__main__":
    main()
