"""Compare radixlm with llama.cpp on one GGUF file: the ids of awkward texts, and the perplexity of a long one.

    python benchmarks/gguf_parity.py FILE.gguf TEXT_FILE [--tools FOLDER] [--chunks 16]

It runs llama.cpp's `llama-tokenize` and `llama-perplexity`. As the latter does, it cuts the text into chunks of 512
tokens and scores the second half of each. With `--chunks 0` the file needs only a vocabulary.
"""

import argparse
import json
import math
import random
import re
import subprocess
import tempfile
from pathlib import Path

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.text.tokenizer import Tokenizer

CHUNK = 512
PIECES = [
    *(
        " ",
        "  ",
        "     ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\u00a0",
        "\u200b",
        "\ufeff",
        "\u3000",
        "'s",
        "'LL",
        "n't",
        "I'M",
    ),
    *(
        "the",
        "Hello",
        "camelCase",
        "UPPER",
        "x_1",
        "0",
        "12",
        "1234567",
        "3.14",
        "²",
        "½",
        "٣",
        "...",
        "?!",
        "-->",
        "//",
    ),
    *(
        "naïve",
        "e\u0301",
        "ß",
        "İ",
        "ﬁ",
        "Привет",
        "你好",
        "こんにちは",
        "한국어",
        "नमस्ते",
        "مرحبا",
        "ไทย",
        "🦙",
        "👩‍👩‍👧",
    ),
    *("<", "|>", "<b>", "{", "\\n", "$", "`"),
]


def run(tools, name, *arguments):
    command = [str(tools / name) if tools else name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    return done.stdout, done.stderr


def compare_ids(args, tokenizer):
    """Each text is 500 random pieces, with a special token among them."""
    rng, num_same, num_tokens = random.Random(0), 0, 0
    for _ in range(args.texts):
        text = "".join(rng.choices([*PIECES, tokenizer.special_tokens[-1]], k=500))
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(text.encode())
            output, _ = run(args.tools, "llama-tokenize", "-m", args.model, "-f", file.name, "--ids", "--no-escape")
        ours, theirs = next(tokenizer.encode([text])), json.loads(output)
        num_same, num_tokens = num_same + (ours == theirs), num_tokens + len(theirs)
        if ours != theirs:
            at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours) - 1)
            print("differs:", *([tokenizer.backend.id_to_token(i) for i in ids[at:][:4]] for ids in (ours, theirs)))
    print(f"{num_same} of {args.texts} texts have the same ids ({num_tokens} tokens)")


def compare_perplexity(args, tokenizer):
    options = ("-m", args.model, "-f", args.text, "-c", CHUNK, "--chunks", args.chunks, "--no-escape")
    theirs = float(
        re.search(r"Final estimate: PPL = ([\d.]+)", "".join(run(args.tools, "llama-perplexity", *options)))[1]
    )
    tokens, bos = next(tokenizer.encode([args.text.read_bytes().decode()])), next(tokenizer.encode([""]))[:1]
    chunks = [bos + tokens[index * CHUNK + len(bos) : (index + 1) * CHUNK] for index in range(args.chunks)]
    with Engine(model_path=args.model, max_total_tokens=16 * CHUNK, max_running_requests=16) as engine:
        results = engine.generate(None, {"max_new_tokens": 1}, chunks, return_logprob=True, logprob_start_len=0)
    logprobs = [entry[0] for each in results for entry in each["meta_info"]["input_token_logprobs"][CHUNK // 2 + 1 :]]
    ours = math.exp(-sum(logprobs) / len(logprobs))
    print(f"perplexity: radixlm {ours:.4f}, llama.cpp {theirs:.4f}, difference {ours / theirs - 1:+.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--tools", type=Path, help="the folder of llama.cpp's programs, if they are not on the PATH")
    parser.add_argument("--texts", type=int, default=20)
    parser.add_argument("--chunks", type=int, default=16)
    args = parser.parse_args()
    tokenizer = Tokenizer(ServerArgs(model_path=args.model))
    compare_ids(args, tokenizer)
    if args.chunks:
        compare_perplexity(args, tokenizer)


if __name__ == "__main__":
    main()
