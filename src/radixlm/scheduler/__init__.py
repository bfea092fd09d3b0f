"""Decides what each step computes. Integers in, an immutable plan out."""

from radixlm.scheduler.limits import SchedulerLimits
from radixlm.scheduler.scheduler import Scheduler
from radixlm.scheduler.sequence import Sequence

__all__ = ["Scheduler", "SchedulerLimits", "Sequence"]
