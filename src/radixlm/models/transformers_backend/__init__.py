"""Any other decoder that transformers has: its own layers, over our paged attention.

A step's rows pass through it as one sequence, each with its own position. That is right only if the rows meet nowhere
but in attention, which `probe.py` checks at start-up.
"""

from radixlm.models.transformers_backend.decoder import TransformersDecoder

__all__ = ["TransformersDecoder"]
