"""At ten times the size, a unit of the host's work costs no more. Cost is counted in lines run, or in bytes."""

import sys
import tracemalloc

import pytest
import scaling


def count_lines(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.slow
@pytest.mark.parametrize("name", scaling.CASES)
def test_a_unit_of_work_runs_no_more_lines(name):
    case, size, _ = scaling.CASES[name]
    size = max(size // 5, 500)  # past the bounds on the work of a step
    small, large = (count_lines(work) / num_units for work, num_units in map(case, (size, 10 * size)))
    assert large < 1.5 * small


def test_evicting_a_page_copies_nothing_of_the_prompt():
    work, _ = scaling.eviction(100_000)
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000
