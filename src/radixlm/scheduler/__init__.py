"""Decides what each step computes. Integers in, an immutable plan out."""

from radixlm.scheduler.recurrent import RecurrentScheduler
from radixlm.scheduler.scheduler import Limits, Scheduler
from radixlm.scheduler.sequence import Sequence
from radixlm.scheduler.tiered import TieredScheduler

__all__ = ["Limits", "RecurrentScheduler", "Scheduler", "Sequence", "TieredScheduler"]
