"""What drafts cost, and how many are worth it. The unit is the time of a step with one row."""

from collections.abc import Set
from dataclasses import dataclass

OVERHEAD = 0.03  # of any step that has drafts


@dataclass(frozen=True)
class DraftCosts:
    row: float  # of each further row, besides the experts that it wakes
    draft_pass: float = 0.0  # of one pass through the drafter, as a share of the same pass through the model
    expert_share: float = 0.0  # of the weights that one row reads, those in routed experts
    expert_odds: float = 1.0  # that a row picks a given expert
    drafts_blocks: bool = False  # whether one pass makes all drafts, with a row for each

    def step(self, num_rows: int) -> float:
        num_experts = (1 - (1 - self.expert_odds) ** num_rows) / self.expert_odds  # over those of one row
        return 1 + self.expert_share * (num_experts - 1) + self.row * (num_rows - 1)

    def drafted_step(self, num_spans: int, num_drafts: int, depth: int) -> float:
        """`depth` is the most drafts that the drafter makes for one span. N-gram guesses do not count."""
        verifying = self.step(num_spans + num_drafts)
        passes = verifying * bool(depth) if self.drafts_blocks else depth * self.step(num_spans)
        return verifying + self.draft_pass * passes + OVERHEAD

    def catch_up(self, num_rows: int) -> float:
        """Of more rows in a pass through the drafter."""
        return self.draft_pass * self.row * num_rows


def choose_counts(
    chances: list[list[float]], costs: DraftCosts | None, max_drafts: int, guessed: Set[int] = frozenset()
) -> list[int]:
    """How many drafts to give each span, for the most tokens in a given time. Without `costs`, as many as fit.

    A span's `chances` say for each draft how likely it is to be accepted, with all before it. The drafts of the
    `guessed` spans come from n-grams, and need no pass through the drafter.
    """
    num_spans = len(chances)
    counts, best_counts = [0] * num_spans, [0] * num_spans
    num_tokens, num_drafts, num_passes = float(num_spans), 0, 0
    best_rate = num_spans / costs.step(num_spans) if costs else 0.0
    worthwhile = best_rate * (costs.step(num_spans + 1) - costs.step(num_spans)) if costs else 0.0
    spans = list(range(num_spans))
    for depth in range(max(map(len, chances))):
        spans = [span for span in spans if depth < len(chances[span]) and chances[span][depth] >= worthwhile]
        spans = sorted(spans, key=lambda span: -chances[span][depth])[: max_drafts - num_drafts]
        if not spans:
            break
        for span in spans:
            counts[span] += 1
            num_tokens += chances[span][depth]
        num_drafts += len(spans)
        num_passes += any(span not in guessed for span in spans)
        rate = num_tokens / costs.drafted_step(num_spans, num_drafts, num_passes) if costs else 0.0
        if rate >= best_rate:
            best_rate, best_counts = rate, counts[:]
    return best_counts
