"""Limits the host time that grammars take from other requests.

Most grammars need microseconds for a token, but an ambiguous one can need a large part of a second. Sequences with
such a grammar skip steps, so that together they take a bounded share of each step and of the engine's time.
"""

import time
from collections.abc import Collection

from radixlm.scheduler.sequence import Sequence

SLOW_SECONDS = 0.005  # a grammar that takes longer for a token is slow
STEP_SECONDS = 0.05  # what slow grammars may take in one step, though one of them always runs
MAX_SHARE = 0.25  # of the engine's time, while other sequences run
# A grammar can turn slow without warning. Once a commit or a step's masks have taken this long, the sequences that
# are left are retracted, and count as slow.
DEADLINE_SECONDS = 0.2


class GrammarBudget:
    def __init__(self) -> None:
        self.constrained: dict[Sequence, None] = {}  # the unfinished sequences that have a grammar, oldest first
        self._served_at: dict[str, float] = {}  # by API call: when a slow grammar of it last ran
        self._resume_at = 0.0

    def choose_skipped(self, running: Collection[Sequence]) -> set[Sequence]:
        """The sequences that are to skip the next step, whether they run or wait."""
        slow = {
            seq: seq.matcher.seconds for seq in self.constrained if seq.matcher and seq.matcher.seconds > SLOW_SECONDS
        }
        skipped, now, spent = set(slow), time.monotonic(), 0.0
        if not slow or (now < self._resume_at and not skipped.issuperset(running)):
            return skipped
        # Calls take turns. Within a call the oldest goes on, so a grammar that is going to fail does so early.
        self._served_at = served_at = {seq.call: self._served_at.get(seq.call, 0.0) for seq in slow}
        for seq in sorted(slow, key=lambda seq: (seq not in running, served_at[seq.call])):
            if spent and spent + slow[seq] > STEP_SECONDS:
                break
            skipped.remove(seq)
            served_at[seq.call], spent = now, spent + slow[seq]
        self._resume_at = now + spent / MAX_SHARE
        return skipped
