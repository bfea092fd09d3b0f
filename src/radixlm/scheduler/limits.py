"""The scheduler's settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerLimits:
    num_slots: int  # the most running sequences
    chunk_tokens: int  # a step has at most this many prompt tokens, and one token for each other sequence
    conservativeness: float = 1.0  # scales the pages that admission reserves for output
    # While prompts keep coming, a sequence that has only its first token skips up to this many steps. A burst of
    # requests then starts to stream together, with one pause each instead of a stutter at every chunk. It skips
    # none for a prompt that is longer than a step and much longer than its own.
    max_held_steps: int = 32
    preemption_threshold: int | None = None  # a request preempts those whose priority is lower by more than this
    share_prefixes: bool = True  # tell the worker which sequences read the same pages
    whole_prompts: bool = False  # never split a prompt; one that exceeds the budget is its step's only chunk
    caches_outputs: bool = True  # False if an output token's KV differs from what it would be in a prompt
    num_lora_slots: int = 0  # the most adapters in a batch; 0 without LoRA
    snapshot_interval: int = 32  # tokens of output between two snapshots of a recurrent state
    num_stages: int = 1  # of the pipeline, each of which holds a step
