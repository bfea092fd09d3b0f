"""Speculative decoding: guess a sequence's next k tokens, and verify them all in one span of 1 + k.

A draft is accepted when it equals what the model samples at its position, so drafts decide only how many tokens a step
yields. Each algorithm has two halves. The scheduler asks its `DraftEstimator` how likely drafts are to be accepted, and
the worker asks its `Drafter` to write them into the device's token table, after the sequence's last token.
"""
