"""Merges the replicas' replies to one query into the reply that a single engine core would give."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from radixlm import types

SUMMED = tuple(name for name in types.Status.__struct_fields__ if name.startswith("num_"))


def merge(answers: Mapping[int, Any], pools: Mapping[int, int]) -> types.Event:
    """`answers` are of one type, and there is at least one. They and the KV pools' sizes are keyed by replica."""
    answers = dict(sorted(answers.items()))
    every = list(answers.values())
    match first := every[0]:
        case types.Flushed():
            return replace(first, success=all(each.success for each in every))
        case types.Status():
            return _merge_statuses(answers, pools)
        case types.TreeDescription():
            status = _merge_statuses({rank: each.status for rank, each in answers.items()}, pools)
            num_generated, num_nodes = sum(each.num_generated for each in every), sum(each.num_nodes for each in every)
            return types.TreeDescription(first.ticket, status, num_generated, _join_trees(every), num_nodes)
        case types.ProfileStatus():
            return _merge_profiles(every)
        case types.MediaPreprocessed():
            return next((each for each in every if not each.failure), first)
        case types.AdminResult():
            done = [each for each in every if not each.error] or [first]
            if isinstance(done[0].value, str):  # of a weight check: every distinct finding counts
                findings = dict.fromkeys(each.value for each in done if each.value)
                return types.AdminResult(first.ticket, value="; ".join(findings))
            is_count = isinstance(done[0].value, int)
            return replace(first, error="", value=sum(each.value for each in done)) if is_count else done[0]
    raise TypeError(f"answers of type {type(first).__name__} cannot be merged")


def _merge_statuses(statuses: Mapping[int, types.Status], pools: Mapping[int, int]) -> types.Status:
    every = list(statuses.values())
    busy = [status for status in every if status.num_running]  # an idle one still reports its last rate
    lengths = [status.accept_lengths for status in every if status.accept_lengths]
    return replace(
        every[0],
        **{name: sum(getattr(status, name) for status in every) for name in SUMMED},
        tokens_per_second=sum(status.tokens_per_second for status in busy or every),
        accept_lengths=tuple(map(fmean, zip(*lengths, strict=True))) or None,
        problem=max(status.problem for status in every),
        shares=tuple(types.ReplicaStatus(rank, pools[rank], status) for rank, status in statuses.items()),
    )


def _join_trees(surveys: list[types.TreeDescription]) -> list[types.TreeBranch]:
    """Put the replicas' radix trees side by side under one root."""
    branches: list[types.TreeBranch] = []
    for survey in surveys:
        offset = len(branches)
        branches += [
            each if each.parent < 0 else replace(each, parent=each.parent + offset) for each in survey.branches
        ]
    return branches


def _merge_profiles(profiles: list[types.ProfileStatus]) -> types.ProfileStatus:
    """A restarted replica knows of no running profile, so the command fails only if all refuse it."""
    return types.ProfileStatus(
        profiles[0].ticket,
        is_active=any(each.is_active for each in profiles),
        num_steps=max(each.num_steps for each in profiles),
        traces=[path for each in profiles for path in each.traces],
        failure=next((each.failure for each in profiles if each.failure), None),
        refusal=profiles[0].refusal if all(each.refusal for each in profiles) else None,
    )
