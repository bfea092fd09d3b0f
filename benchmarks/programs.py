"""Whole programs with the prefix cache on and off: few-shot GSM8K, and a judge that forks.

    python benchmarks/programs.py GSM8K/test.jsonl [--model MODEL] [--only-cached] [--set page_size=16]

The hit rate is the share of the programs' prompt tokens that the engine did not compute. What it computes for the
frontend's warm-up requests counts against it. The best possible rate is that of a boundless cache, which computes each
distinct prefix once and keeps what was generated.
"""

import argparse
import json
import time
from pathlib import Path

from transformers import AutoTokenizer

import radixlm as sgl
from radixlm.lang.backend.engine import EngineBackend

NUM_SHOTS = 5
CRITERIA = ["arithmetic", "logic", "completeness", "clarity", "brevity"]
RUBRIC = (
    "You mark solutions to arithmetic problems. A good solution uses every fact that the problem gives, shows each "
    "step of the calculation, makes no mistake, and ends with the number that was asked for. Be fair and brief."
)


@sgl.function
def few_shot(s, shots, question):
    s += shots + "Question: " + question + "\nAnswer:"
    s += sgl.gen("answer", max_tokens=96, stop=["Question", "\n\n"])


@sgl.function
def judge(s, question, answer):
    s += sgl.system(RUBRIC)
    s += sgl.user_begin() + "Problem: " + question + "\n\nSolution: " + answer + "\n\n"
    forks = s.fork(len(CRITERIA))
    for fork, criterion in zip(forks, CRITERIA, strict=True):
        fork += f"Judge the solution's {criterion} in one sentence." + sgl.user_end()
        fork += sgl.assistant(sgl.gen("judgement", max_tokens=24, stop="\n"))
    forks.join()
    s += "".join(f"On its {name}: {text}\n" for name, text in zip(CRITERIA, s["judgement"], strict=True))
    s += "Sum these judgements up." + sgl.user_end() + sgl.assistant(sgl.gen("summary", max_tokens=24))
    s += sgl.user("Score it from 1 to 9.") + sgl.assistant("Score: " + sgl.gen("score", regex="[1-9]"))


class Recorder(EngineBackend):
    def __init__(self, engine):
        super().__init__(engine)
        self.calls = []  # in the order in which they ended

    def request(self, body):
        reply = super().request(body)
        self.calls.append((body, reply))
        return reply


def hit_rates(calls, tokenizer):
    """The measured rate and the best possible."""
    num_computed = sum(reply["meta_info"]["prompt_tokens"] - reply["meta_info"]["cached_tokens"] for _, reply in calls)
    tree, num_needed, num_distinct = {}, 0, 0
    for body, reply in calls:
        if body["sampling_params"]["max_new_tokens"] == 0:  # a warm-up
            continue
        prompt, node = tokenizer.encode(body["text"]), tree
        assert len(prompt) == reply["meta_info"]["prompt_tokens"]
        num_needed += len(prompt)
        for position, token in enumerate(prompt + reply["output_ids"]):
            num_distinct += position < len(prompt) and token not in node
            node = node.setdefault(token, {})
    return 1 - num_computed / num_needed, 1 - num_distinct / num_needed


def measure(workloads, settings):
    """For each workload: its seconds, its calls and its programs' texts."""
    results = {}
    with sgl.Engine(**settings) as engine:
        engine.generate("Warm up", {"max_new_tokens": 4, "regex": "[1-9]+"})
        for name, (program, items) in workloads.items():
            assert engine.flush_cache().success
            backend, began = Recorder(engine), time.perf_counter()
            texts = [state.text() for state in program.run_batch(items, temperature=0, backend=backend)]
            results[name] = time.perf_counter() - began, backend.calls, texts
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", type=Path, help="GSM8K as JSON lines; the first five are the shots")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num-questions", type=int, default=24)
    parser.add_argument("--num-judged", type=int, default=8)
    parser.add_argument("--only-cached", action="store_true", help="measure the hit rates, and no speed-up")
    parser.add_argument("--set", action="append", default=[], metavar="FLAG=VALUE", help="a setting of the engine")
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.problems.read_text(encoding="utf-8").splitlines() if line.strip()]
    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows[:NUM_SHOTS])
    rows = rows[NUM_SHOTS:]
    workloads = {
        "Few-shot GSM8K": (
            few_shot.bind(shots=shots),
            [{"question": r["question"]} for r in rows[: args.num_questions]],
        ),
        "Forked judge": (judge, [[row["question"], row["answer"]] for row in rows[: args.num_judged]]),
    }
    settings = {"model_path": args.model, "max_total_tokens": 32768, **dict(each.split("=", 1) for each in args.set)}
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    cached = measure(workloads, settings)
    plain = {} if args.only_cached else measure(workloads, settings | {"disable_radix_cache": True})

    for name, (seconds, calls, texts) in cached.items():
        rate, best = hit_rates(calls, tokenizer)
        print(f"{name}: {len(texts)} programs, {len(calls)} requests")
        print(f"  hit rate {rate:.1%}, best possible {best:.1%}: {rate / best:.1%} of it")
        if name in plain:
            slow, _, others = plain[name]
            num_same = sum(one == other for one, other in zip(texts, others, strict=True))
            print(f"  {seconds:.1f} s with the cache, {slow:.1f} s without: {slow / seconds:.2f} times as fast")
            print(f"  {num_same} of {len(texts)} texts are the same without the cache")


if __name__ == "__main__":
    main()
