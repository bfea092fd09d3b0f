"""Maps a model's layers to the names of their tensors in a checkpoint, whose prefixes vary between releases."""

from collections.abc import Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor

from radixlm.layers.weights import Part, WeightSource

# From a layer's path in the `Decoder` to its checkpoint modules; {} stands for the block's index.
# A path that has the index itself wins, for a block that differs from the rest.
Names = Mapping[str, tuple[Part, ...]]
ALWAYS_UNREAD = ("*inv_freq", "*lm_head.weight")  # `tied_embeddings` checks a head that is not read
OLDER_ENDINGS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}  # as in Google's BERT


class WeightNames(dict[str, tuple[Part, ...]]):
    """A family's `Names`, with the other prefixes that its checkpoints use and the tensors that it skips."""

    def __init__(
        self,
        names: Mapping[str, tuple[Part, ...]],
        *,
        prefixes: Mapping[str, Sequence[str]] | None = None,  # from a prefix in `names` to others that it may have
        unread: Sequence[str] = (),  # shell patterns for the tensors that are left out on purpose
        elsewhere: Sequence[str] = (),  # shell patterns for the tensors that other ranks load
        derived: Mapping[str, Sequence[int]] | None = None,  # by shell pattern: integer tensors that the config gives
    ) -> None:
        """If `names` is itself a `WeightNames`, the keyword arguments extend its settings.

        A prefix that begins with a dot stands anywhere in a name, and several of those may apply to one name.
        """
        super().__init__(names)
        self.prefixes: dict[str, Sequence[str]] = dict(getattr(names, "prefixes", {}))
        for prefix, others in (prefixes or {}).items():
            self.prefixes[prefix] = (*self.prefixes.get(prefix, ()), *others)
        self.derived: dict[str, Sequence[int]] = {**getattr(names, "derived", {}), **(derived or {})}
        self.unread: Sequence[str] = (*getattr(names, "unread", ()), *unread)
        self.elsewhere: Sequence[str] = (*getattr(names, "elsewhere", ()), *elsewhere)

    def find_unexpected(self, tensors: Iterable[str]) -> list[str]:
        return sorted(leave_out(tensors, (*ALWAYS_UNREAD, *self.unread, *self.elsewhere, *self.derived)))


def leave_out(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if not any(fnmatchcase(name, pattern) for pattern in patterns)]


class PrefixedSource:
    """A `WeightSource` that also looks for each tensor under its other prefixes and older suffixes."""

    def __init__(self, source: WeightSource, prefixes: Mapping[str, Sequence[str]]) -> None:
        self._source, self._prefixes = source, prefixes

    def __contains__(self, name: str) -> bool:
        return find_spelling(name, self._source, self._prefixes) in self._source

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._source.read(find_spelling(name, self._source, self._prefixes), shape)


def find_spelling(name: str, known: WeightSource | Container[str], prefixes: Mapping[str, Sequence[str]]) -> str:
    """The variant of `name` that is in `known`, or `name` itself if none is."""
    spellings = [name]
    for prefix, others in prefixes.items():
        if name.startswith(prefix):
            spellings += [other + name.removeprefix(prefix) for other in others]
        elif prefix[:1] == "." and prefix in name:
            spellings += [each.replace(prefix, other) for each in spellings for other in others]
    for ending, older in OLDER_ENDINGS.items():
        spellings += [each.removesuffix(ending) + older for each in spellings if each.endswith(ending)]
    return next((spelling for spelling in spellings if spelling in known), name)
