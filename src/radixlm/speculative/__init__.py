"""Speculative decoding: guess a sequence's next k tokens, and check them all in one span of 1 + k.

A draft is accepted when it equals what the model samples at its position, so drafts decide only how many tokens a step
yields. `Planner` wraps the scheduler and `Verifier` wraps the runner; without speculation neither exists.

A source of drafts has a half on each side: a `Forecaster` says how likely they are, and a `Drafter` writes them into
the device's token table, after the sequence's last token.
"""
