"""Sampling noise as a pure function of (seed, position, token). Every backend computes these same bits."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def _mix(x: Any) -> Any:
    """MurmurHash3's finaliser, a bijection on uint32."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def gumbel(seed: int, position: int, like: Tensor) -> Tensor:
    """Standard Gumbel noise for each token of the vocabulary, which `like` spans."""
    salt = _mix(np.array([seed & 0xFFFFFFFF], np.uint32))
    key = _mix(salt + _mix(np.array([position], np.uint32)))
    bits = _mix(_mix(np.arange(len(like), dtype=np.uint32) + key) ^ salt)
    # Small values of `uniform` make the large noise that decides a sample, and float32 resolves those finely.
    uniform = np.minimum((bits.astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-32), np.float32(1 - 2.0**-24))
    return torch.from_numpy(-np.log(-np.log1p(-uniform))).to(like.device)
