"""Times an embedding model in radixlm and in sentence-transformers, on the same device, precision and texts."""

import argparse
import random
import statistics
import time

import numpy as np
from sentence_transformers import SentenceTransformer

from radixlm import Engine

WORDS = ("the", "river", "runs", "past", "an", "old", "mill", "where", "people", "once", "made", "flour", "for", "town")


def measure(name, encode, texts, num_singles):
    encode(texts[:32])
    began = time.perf_counter()
    vectors = np.array(encode(texts))
    rate, latencies = len(texts) / (time.perf_counter() - began), []
    for text in texts[:num_singles]:
        began = time.perf_counter()
        encode([text[:60]])
        latencies.append(time.perf_counter() - began)
    print(f"{name}: {rate:.0f} texts/s; a short text alone takes {1000 * statistics.median(latencies):.1f} ms")
    return vectors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--num-texts", type=int, default=512)
    args, rng = parser.parse_args(), random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=rng.randrange(8, 128))) for _ in range(args.num_texts)]

    with Engine(model_path=args.model, disable_radix_cache=True) as engine:
        info = engine.get_server_info()
        ours = measure("radixlm", lambda batch: [result["embedding"] for result in engine.encode(batch)], texts, 50)
    model = SentenceTransformer(args.model, device=info["device"], model_kwargs={"dtype": info["dtype"]})
    theirs = measure("sentence-transformers", model.encode, texts, 50)
    print(f"{info['device']}, {info['dtype']}: the vectors differ by at most {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    main()
