"""PYTHONPATH=tests python -m soak --minutes 30"""

import argparse
import sys
from functools import partial

from soak.rounds import Settings, find_growth, soak

parser = argparse.ArgumentParser(prog="soak", description="Serve a tiny random model under a seeded mix of requests.")
parser.add_argument("--minutes", type=float, default=30)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
parser.add_argument("--deterministic", action="store_true", help="serve in that mode: bfloat16, and no pictures")
parser.add_argument("--kills", type=int, default=0, help="add a disk tier, and then kill -9 the server so many times")
report = soak(Settings(**vars(parser.parse_args())), partial(print, flush=True))

print()
for name, count in sorted(report.counts.items()):
    print(f"{name:40} {count:10}")
print(f"{'largest gap between logprobs':40} {report.largest_gap:10.2g}\n")
for name, readings in report.memory.items():
    print(f"{name:40} {readings[-1] / 2**20:10.1f} MiB, {find_growth(readings) / 2**20:+.1f} since the warm-up")
for check, problems in report.failures.items():
    print(f"\nFAILED {check}, {len(problems)} times:", *problems[:3], sep="\n  ")
print("\nFAILED" if report.failures else "\nPassed")
sys.exit(bool(report.failures))
