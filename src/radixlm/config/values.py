"""Declares which values a setting takes, and converts and checks one."""

import json
from dataclasses import Field, dataclass, field
from os import PathLike, fspath
from typing import Any

import msgspec

from radixlm.config.adapters import spell_paths
from radixlm.config.options import flag
from radixlm.errors import StartupError


@dataclass(frozen=True)
class Option:
    """What a setting means and which values it takes. Ranges include both ends."""

    help: str
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    low: float | None = None
    high: float = 2**31 - 1
    is_json: bool = False  # holds the text of a JSON object; a mapping is accepted for it
    is_secret: bool = False  # its value never appears in a message or in /server_info


def option(default: Any, help: str, **rules: Any) -> Any:
    return field(default=default, metadata={"option": Option(help, **rules)})


def convert(setting: Field[Any], kind: Any, value: Any) -> Any:
    """`value` as the type `kind`, if the setting takes it."""
    rules: Option = setting.metadata["option"]

    def refusal(expected: str) -> StartupError:
        return StartupError(f"{flag(setting.name)} must be {expected}" + f", not {value!r}" * (not rules.is_secret))

    if isinstance(value, PathLike):
        value = fspath(value)
    elif setting.name == "lora_paths":
        value = spell_paths(value)
    elif rules.is_json and isinstance(value, dict):
        value = json.dumps(value, default=str)
    elif rules.choices and isinstance(value, str):
        value = next((choice for choice in rules.choices if choice.lower() == value.lower()), value)
    if isinstance(value, str) and "tuple" in str(setting.type):
        value = (value,)
    try:
        value = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        kinds = {"str": "text", "bool": "true or false", "int": "a whole number", "float": "a number"}
        kinds["tuple[str, ...]"] = "a list of names"
        raise refusal(kinds.get(str(setting.type).removesuffix(" | None"), "a list of whole numbers")) from None
    if value is None:
        return None
    if value in ("", ()) or (isinstance(value, tuple) and "" in value):
        raise StartupError(f"{flag(setting.name)} must not be empty; give it a value, or leave it out")
    if rules.choices and value not in rules.choices:
        raise refusal("one of " + ", ".join(rules.choices))
    if rules.low is not None:
        for number in value if isinstance(value, tuple) else (value,):
            if not rules.low <= number <= rules.high:
                raise refusal(f"at most {rules.high}" if number > rules.high else f"at least {rules.low}")
    if rules.is_json:
        try:
            msgspec.json.decode(value, type=dict)
        except msgspec.DecodeError:
            raise refusal("a JSON object") from None
    return value
