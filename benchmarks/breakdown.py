"""Where the GPU's time goes in each workload, by kernel.

    python benchmarks/breakdown.py CHECKPOINT [--only single,prefix] [--set KEY=VALUE ...]

Kernels overlap, so each is charged from the end of the one before it to its own end.
"""

import argparse
import random
import time
from collections import Counter

import torch
import workloads

import radixlm


def break_down(engine, name):
    unit, make = workloads.WORKLOADS[name]
    job = make(random.Random(0))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        began = time.perf_counter()
        workloads.run(engine, unit, job)
        seconds = time.perf_counter() - began
    charged, calls = charge_kernels(profiler)
    print(f"{name}: {seconds * 1e3:.0f} ms, of which {seconds * 1e3 - charged.total() / 1e6:.0f} before or after")
    for kernel, nanoseconds in charged.most_common(11):
        each = f"{calls[kernel]:7} x {nanoseconds / calls[kernel] / 1e3:7.1f} us" if calls[kernel] else ""
        print(f"  {kernel:44} {nanoseconds / 1e6:8.1f} ms {each}")


def charge_kernels(profiler):
    """The nanoseconds and the launches of each kernel."""
    events = (e for e in profiler.profiler.kineto_results.events() if e.device_type() == torch.autograd.DeviceType.CUDA)
    spans = sorted((e.start_ns(), e.start_ns() + e.duration_ns(), e.name()[:44]) for e in events)
    charged, calls, clock = Counter(), Counter(), spans[0][0]
    for start, end, kernel in spans:
        charged["(idle)"] += max(start - clock, 0)
        charged[kernel] += max(end - max(start, clock), 0)
        calls[kernel] += 1
        clock = max(clock, end)
    return charged, calls


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--only", default="single,batch32,prefill,prefix")
    parser.add_argument("--time", default="", help="workloads to time first, without the profiler")
    parser.add_argument("--set", type=workloads.setting, action="append", default=[], help="an Engine argument")
    args = parser.parse_args()
    with radixlm.Engine(model_path=args.checkpoint, **dict(args.set)) as engine:
        for name in filter(None, args.time.split(",")):
            unit, make = workloads.WORKLOADS[name]
            workloads.warm_up(engine, make(random.Random(-1)))
            print(f"{name}: {workloads.run(engine, unit, make(random.Random(0))):.1f} {unit}/s", flush=True)
        for name in filter(None, args.only.split(",")):
            break_down(engine, name)


if __name__ == "__main__":
    main()
