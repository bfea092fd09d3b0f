"""Seeded fuzzing. `RADIXLM_FUZZ=100 pytest tests/text --timeout 0` runs a hundred times as many rounds.

A check takes all its choices from one `random.Random`, so a coverage-guided fuzzer can drive it through a subclass.
"""

import os
import random
import sys


def rounds(count):
    return map(random.Random, range(count * int(os.environ.get("RADIXLM_FUZZ", "1"))))


def count_calls(work):
    """The cost of `work()`, as the calls that it makes and the generators that it resumes."""
    count, previous = 0, sys.getprofile()

    def tally(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(tally)
    try:
        work()
    finally:
        sys.setprofile(previous)
    return count
