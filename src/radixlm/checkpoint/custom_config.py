"""Reads configs that transformers does not know, or knows under other field names, without the checkpoint's code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from radixlm.errors import StartupError

Fields = dict[str, Any]


@dataclass(frozen=True)
class CustomConfig:
    """How to read the config.json of one `model_type`. The steps apply in the order of these fields."""

    model_type: str
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for absent or null fields, by the checkpoint's names
    renames: Mapping[str, str] = field(default_factory=dict)  # to transformers' names, which win if both are given
    derive: Callable[[Fields], Fields] | None = None  # returns fields to add or replace
    like: str | None = None  # the model type whose transformers config class to use; None for a plain config
    is_alias: bool = False  # it is that model under another name, so the config takes that model type

    def translate(self, given: Fields) -> Fields:
        fields = dict(given)
        for name, default in self.defaults.items():
            if fields.get(name) is None:
                fields[name] = default
            elif isinstance(default, int | float) and not isinstance(fields[name], int | float):
                raise StartupError(f"the model's {name} must be like {default!r}; fix config.json or its overrides")
        for theirs, ours in self.renames.items():
            if theirs in fields and given.get(ours) is None:
                fields[ours] = fields[theirs]
        return fields | self.derive(fields) if self.derive else fields

    def create_config(self, fields: Fields) -> Any:
        from transformers import CONFIG_MAPPING

        config = (CONFIG_MAPPING[self.like] if self.like else _define_plain_config())(**fields)
        config.model_type = self.like if self.is_alias else self.model_type
        return config


class MissingFieldError(StartupError, AttributeError):
    """A one-line error for the user if a family needs the field. `getattr` with a default still works."""


@cache
def _define_plain_config() -> Any:
    from transformers import PreTrainedConfig

    def report_missing(config: object, name: str) -> None:
        raise MissingFieldError(f"the model's config lacks {name}; fix config.json or its overrides")

    # Declaring `rope_parameters` makes transformers gather the older spellings into it.
    members = {"rope_parameters": None, "__annotations__": {"rope_parameters": Any}, "__getattr__": report_missing}
    return type("PlainConfig", (PreTrainedConfig,), members | {"__module__": __name__})
