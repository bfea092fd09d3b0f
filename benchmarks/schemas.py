"""How many JSON schemas compile, and whether what they allow is valid.

    python benchmarks/schemas.py SCHEMAS.jsonl [--model MODEL]

A line has a `schema`, and may have `valid` and `invalid` lists of values, as JSONSchemaBench's MaskBench does. Each
schema that compiles is checked against those, and against replies from the model, which `jsonschema` judges.
"""

import argparse
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
from llguidance import LLMatcher

import radixlm
from radixlm.grammar.builder import GrammarBuilder
from radixlm.grammar.vocabulary import Vocabulary
from radixlm.text.tokenizer import Tokenizer


def check_examples(case, grammars, trie):
    matcher = LLMatcher(trie, grammars.read("json_schema", case["schema"]).text, log_level=0)
    counts = Counter({"schemas": 1, "compiled": not matcher.is_error()})
    for kind in () if matcher.is_error() else ("valid", "invalid"):
        for value in case.get(kind, ()):
            trial = matcher.deep_copy()
            allowed = trial.consume_tokens(trie.tokenize_str(json.dumps(value, ensure_ascii=False)))
            counts[f"{kind} examples {'allowed' if allowed and trial.is_accepting() else 'ruled out'}"] += 1
    return counts


def check_replies(case, engine, params):
    schema, prompt = case["schema"], "Here is a short example of the JSON:\n"
    try:
        results = engine.generate([prompt], {**params, "json_schema": schema})
    except radixlm.RequestError as error:
        print(f"{case.get('id')}: refused: {str(error)[:150]}", flush=True)
        return Counter(["requests refused"])
    validator, counts = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema), Counter()
    for result in results:
        if result["meta_info"]["finish_reason"]["type"] != "stop":
            counts["replies cut short"] += 1
        elif problem := next(validator.iter_errors(json.loads(result["text"])), None):
            print(f"{case.get('id')}: INVALID: {problem.message[:150]} in {result['text'][:300]!r}", flush=True)
            counts["replies invalid"] += 1
        else:
            counts["replies valid"] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("schemas", type=argparse.FileType())
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=100, help="0 leaves out the replies")
    args = parser.parse_args()
    cases, settings = [json.loads(line) for line in args.schemas], radixlm.ServerArgs(model_path=args.model)

    tokenizer = Tokenizer(settings)
    grammars = GrammarBuilder(settings, {}, frozenset([tokenizer.eos_token_id]))
    trie = Vocabulary(tokenizer.backend, tokenizer.backend.get_vocab_size(), [tokenizer.eos_token_id]).trie
    counts = sum((check_examples(case, grammars, trie) for case in cases), Counter())
    if args.max_new_tokens:
        # A small model rambles, and only a reply that ends can be judged: favour the tokens that close things.
        closers = {token: 3 for text, token in tokenizer.backend.get_vocab().items() if set(text) & set('"]}')}
        params = {"max_new_tokens": args.max_new_tokens, "sampling_seed": 0, "logit_bias": closers}
        with radixlm.Engine(model_path=args.model) as engine, ThreadPoolExecutor(32) as threads:
            counts = sum(threads.map(lambda case: check_replies(case, engine, params), cases), counts)
    print(*(f"{name}: {count}" for name, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
