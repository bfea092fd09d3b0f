#!/usr/bin/env python3
"""Measure what recording and returning the routed experts costs.

python make_checkpoint.py Qwen3-30B-A3B /tmp/moe --no-weights
python routed_experts.py /tmp/moe --set load_format=dummy
"""

import argparse
import random
import statistics
from functools import partial
from types import SimpleNamespace
from typing import Any

from workloads import WORKLOADS, run, setting, warm_up

from radixlm import Engine


def measure(engine: Any, name: str, repeat: int, **fields: Any) -> float:
    unit, make = WORKLOADS[name]
    asking = SimpleNamespace(flush_cache=engine.flush_cache, generate=partial(engine.generate, **fields))
    warm_up(asking, make(random.Random(-1)))
    return statistics.median(run(asking, unit, make(random.Random(i))) for i in range(repeat))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--only", default="single,batch-64,batch-256")
    parser.add_argument("--set", type=setting, action="append", default=[], help="an Engine argument")
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_args()

    with Engine(model_path=args.checkpoint, **dict(args.set)) as engine:
        plain = {name: measure(engine, name, args.repeat) for name in args.only.split(",")}
    with Engine(model_path=args.checkpoint, enable_return_routed_experts=True, **dict(args.set)) as engine:
        for name, rate in plain.items():
            recorded, returned = (measure(engine, name, args.repeat, return_routed_experts=on) for on in (False, True))
            print(f"{name:10} {rate:8.0f}/s; recorded {recorded / rate - 1:+.1%}, returned {returned / rate - 1:+.1%}")


if __name__ == "__main__":
    main()
