"""The thread pool's native loop, which runs a whole graph without calling Python.

Each thread owns a contiguous share of a launch's tasks, which keeps its reads sequential, and then steals from the
others' shares. A launch ends when all its tasks are done, so nobody waits for a thread that wakes late.
"""

from __future__ import annotations

from llvmlite import ir

from radixlm.kernels.cpu.arguments import (
    COUNTER_GAP,
    COUNTERS,
    GENERATION,
    GRAPH,
    INSIDE,
    LAUNCH_WORDS,
    NUM_ENDED,
    NUM_LAUNCHES,
    SCRATCH,
    SCRATCH_FLOATS,
    WorkArgs,
)
from radixlm.kernels.cpu.jit.emitter import I32, I64, POINTER, VOID, IREmitter
from radixlm.kernels.cpu.jit.language import INT, NOTHING, Pointer, PointerType, TypedPointer, jit, primitive
from radixlm.kernels.cpu.target import TARGET

NUM_PATIENT_SPINS = 400  # about ten microseconds; stealing sooner would only contend for the owners' counters
NUM_SPINS = 2000  # tens of microseconds, after which a waiting thread offers its core to others
NUM_LINGERS = 8000  # a few milliseconds, which covers Python's work between two graphs; then a worker sleeps


def work(a: WorkArgs, thread: int, unused: Pointer) -> None:
    """Thread 0 runs the graph that `control` describes. The others join each graph, and return after an idle spell."""
    generation, inside = a.control + GENERATION, a.control + INSIDE
    if thread == 0:
        _add(generation, 1)
        _run(a, thread)
        _add(generation, 1)
        _wait_for(inside, 0)  # the graph's memory may be freed once this returns
        return
    last, num_waits = 0, 0
    while num_waits < NUM_LINGERS:
        current = _read(generation)
        if current % 2 and current != last:
            _add(inside, 1)
            if _read(generation) == current:
                _run(a, thread)
            _add(inside, -1)
            last, num_waits = current, 0
        num_waits += 1
        _relax(num_waits)


@jit
def _run(a: WorkArgs, thread: int) -> None:
    graph, num_launches, num_ended = _point_to(a.control[GRAPH]), a.control[NUM_LAUNCHES], a.control + NUM_ENDED
    scratch = _point_to(a.control[SCRATCH] + 4 * thread * a.control[SCRATCH_FLOATS])
    for index in range(num_launches):
        if graph[index * LAUNCH_WORDS + 1] == 0:  # no tasks
            continue
        _run_share(a, index, thread, scratch)
        num_waits = 0
        while _read(num_ended) <= index:
            num_waits += 1
            _relax(num_waits)
            for turn in range(1, a.num_threads if num_waits == NUM_PATIENT_SPINS else 0):
                if _read(num_ended) <= index:
                    _run_share(a, index, (thread + turn) % a.num_threads, scratch)


@jit
def _run_share(a: WorkArgs, index: int, owner: int, scratch: Pointer) -> None:
    """Run the unclaimed tasks of one thread's share. Whoever finishes the launch's last task announces its end."""
    launch, stride = _point_to(a.control[GRAPH]) + index * LAUNCH_WORDS, a.control[NUM_LAUNCHES] + COUNTER_GAP
    counters, num_tasks = _point_to(a.control[COUNTERS]) + index, launch[1]  # [owner, launch], with a last row for all
    claimed, finished = counters + owner * stride, counters + a.num_threads * stride
    first, end = -(-num_tasks * owner // a.num_threads), -(-num_tasks * (owner + 1) // a.num_threads)
    num_done = 0
    while first < end and first + _read(claimed) < end:
        task = first + _add(claimed, 1)
        if task < end:
            _call(launch[0], launch + 2, task, scratch)
            num_done += 1
    if num_done and (num_done == num_tasks or _add(finished, num_done) + num_done == num_tasks):
        _publish(a.control + NUM_ENDED, index + 1)


@jit
def _wait_for(word: Pointer, value: int) -> None:
    num_waits = 0
    while _read(word) != value:
        num_waits += 1
        _relax(num_waits)


@primitive(NOTHING, INT)
def _relax(e: IREmitter, num_waits: ir.Value) -> None:
    with e.b.if_else(e.b.icmp_signed("<", num_waits, I64(NUM_SPINS))) as (briefly, long):
        with briefly:
            if TARGET.name != "neon":
                e.call("llvm.x86.sse2.pause", VOID)
        with long:
            e.call("sched_yield", I32)


@primitive(INT, PointerType)
def _read(e: IREmitter, word: TypedPointer) -> ir.Value:
    return e.b.load_atomic(e.b.bitcast(word.address, I64.as_pointer()), "seq_cst", 8, typ=I64)


@primitive(INT, PointerType, INT)
def _add(e: IREmitter, word: TypedPointer, amount: ir.Value) -> ir.Value:
    """Atomically; returns the value before."""
    return e.b.atomic_rmw("add", e.b.bitcast(word.address, I64.as_pointer()), amount, "seq_cst")


@primitive(NOTHING, PointerType, INT)
def _publish(e: IREmitter, word: TypedPointer, value: ir.Value) -> None:
    e.b.store_atomic(value, e.b.bitcast(word.address, I64.as_pointer()), "release", 8)


@primitive(PointerType("int64"), INT)
def _point_to(e: IREmitter, address: ir.Value) -> ir.Value:
    return e.b.inttoptr(address, POINTER)


@primitive(NOTHING, INT, PointerType, INT, PointerType)
def _call(e: IREmitter, kernel: ir.Value, arguments: TypedPointer, task: ir.Value, scratch: TypedPointer) -> None:
    signature = ir.FunctionType(VOID, [POINTER, I64, POINTER])
    e.b.call(e.b.inttoptr(kernel, signature.as_pointer()), [arguments.address, task, scratch.address])
