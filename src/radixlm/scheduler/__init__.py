"""Decides what each step computes. Integers in, an immutable plan out."""

from radixlm.scheduler.scheduler import Limits, Scheduler
from radixlm.scheduler.sequence import Sequence
from radixlm.scheduler.snapshots import RecurrentScheduler
from radixlm.scheduler.tiered import TieredScheduler

__all__ = ["Limits", "RecurrentScheduler", "Scheduler", "Sequence", "TieredScheduler"]
