"""Tables of weight names for families whose checkpoints differ in their prefixes, or hold more than the model needs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor

from radixlm.layers.weights import Part, WeightSource

# From a layer's path in the `Decoder` to its checkpoint modules; {} stands for the block's index.
Names = Mapping[str, tuple[Part, ...]]
ALWAYS_UNREAD = ("*inv_freq", "*lm_head.weight")  # a buffer that is computed, and the copy of a tied embedding
OLDER_ENDINGS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}  # as in Google's BERT


class WeightNames(dict[str, tuple[Part, ...]]):
    """A family's table of names, and what else it knows about the tensors of its checkpoints."""

    def __init__(
        self,
        names: Mapping[str, tuple[Part, ...]],
        *,
        prefixes: Mapping[str, Sequence[str]] | None = None,  # from a prefix in `names` to others that it may have
        unread: Sequence[str] = (),  # shell patterns for the tensors that are left out on purpose
        elsewhere: Sequence[str] = (),  # and for those that other ranks read
    ) -> None:
        """If `names` is itself a `WeightNames`, these add to its own."""
        super().__init__(names)
        self.prefixes: dict[str, Sequence[str]] = dict(getattr(names, "prefixes", {}))
        for prefix, others in (prefixes or {}).items():
            self.prefixes[prefix] = (*self.prefixes.get(prefix, ()), *others)
        self.unread: Sequence[str] = (*getattr(names, "unread", ()), *unread)
        self.elsewhere: Sequence[str] = (*getattr(names, "elsewhere", ()), *elsewhere)

    def find_unexpected(self, tensors: Iterable[str]) -> list[str]:
        return sorted(leave_out(tensors, (*ALWAYS_UNREAD, *self.unread, *self.elsewhere)))


def leave_out(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if not any(fnmatchcase(name, pattern) for pattern in patterns)]


class PrefixedSource:
    """A source whose tensors are also found under their other prefixes, and their older endings."""

    def __init__(self, source: WeightSource, prefixes: Mapping[str, Sequence[str]]) -> None:
        self._source, self._prefixes = source, prefixes

    def __contains__(self, name: str) -> bool:
        return find_spelling(name, self._source, self._prefixes) in self._source

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._source.read(find_spelling(name, self._source, self._prefixes), shape)


def find_spelling(name: str, known: WeightSource | Container[str], prefixes: Mapping[str, Sequence[str]]) -> str:
    """The first of its spellings that is known; else the name as it is."""
    spellings = [name]
    for prefix, others in prefixes.items():
        if name.startswith(prefix):
            spellings += [other + name.removeprefix(prefix) for other in others]
    for ending, older in OLDER_ENDINGS.items():
        spellings += [each.removesuffix(ending) + older for each in spellings if each.endswith(ending)]
    return next((spelling for spelling in spellings if spelling in known), name)
