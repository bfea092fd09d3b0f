"""Creates the per-slot device tables, and applies a plan's changes to them."""

from collections.abc import Sequence

import numpy as np
import torch

from radixlm.kernels.operands import Tables
from radixlm.kernels.transfer import upload
from radixlm.plan import Admission, Jump, PageWrite


def create_tables(num_slots: int, context_length: int, num_groups: int, page_size: int, device: torch.device) -> Tables:
    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=device)

    num_pages = -(-context_length // (4 * page_size)) * 4  # so that every row starts on a 16-byte boundary
    return Tables(
        tokens=zeros(num_slots, context_length + 1),
        num_tokens=zeros(num_slots),
        num_prompt_tokens=zeros(num_slots),
        seeds=zeros(num_slots),
        sampling=zeros(num_slots, 4).float(),
        pages=zeros(num_groups, num_slots, num_pages),
    )


def write_admissions(tables: Tables, admissions: list[Admission]) -> None:
    device = tables.tokens.device
    all_tokens = upload(np.concatenate([np.frombuffer(a.tokens, np.int32) for a in admissions]), device)
    for admission, tokens in zip(admissions, all_tokens.split([len(a.tokens) for a in admissions]), strict=True):
        tables.tokens[admission.slot, : len(tokens)] = tokens

    integers = [(slot, len(tokens), len(r.prompt), _fold(r.sampling.seed)) for slot, r, tokens, _ in admissions]
    slots, num_tokens, num_prompt_tokens, seeds = upload(np.array(integers).astype(np.int32), device).T
    tables.num_tokens[slots] = num_tokens
    tables.num_prompt_tokens[slots] = num_prompt_tokens
    tables.seeds[slots] = seeds
    choices = [a.request.sampling for a in admissions]
    floats = [(s.temperature, min(s.top_k, 1 << 24), s.top_p, s.min_p) for s in choices]
    tables.sampling[slots] = upload(np.array(floats, np.float32), device)


def write_jumps(tables: Tables, jumps: Sequence[Jump]) -> None:
    width, device = tables.tokens.shape[1], tables.tokens.device
    entries = [(slot * width + first + i, token) for slot, first, tokens in jumps for i, token in enumerate(tokens)]
    places, token_ids = upload(np.array(entries), device).T
    slots, lengths = upload(np.array([(slot, first + len(tokens)) for slot, first, tokens in jumps]), device).T
    tables.tokens.view(-1).index_copy_(0, places, token_ids.int())
    tables.num_tokens.index_copy_(0, slots, lengths.int())


def write_pages(tables: Tables, writes: list[PageWrite]) -> None:
    _, num_slots, width = tables.pages.shape
    places: list[int] = []
    values: list[int] = []
    for group, slot, index, pages in writes:
        first = (group * num_slots + slot) * width + index
        places += range(first, first + len(pages))
        values += pages
    if places:
        indices, entries = upload(np.array([places, values]), tables.pages.device)
        tables.pages.view(-1).index_copy_(0, indices, entries.int())


def _fold(seed: int) -> int:
    """32 bits that depend on all of a 64-bit seed."""
    return (seed + (seed >> 32) * 0x9E3779B1) & 0xFFFFFFFF
