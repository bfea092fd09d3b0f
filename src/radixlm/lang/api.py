"""The functions that programs are written with. Their names, and the order of their arguments, are SGLang's."""

import json
import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, overload

from radixlm.global_config import global_config
from radixlm.lang import reasoning
from radixlm.lang.backend.resolve import find_backend
from radixlm.lang.choices import ChoicesSamplingMethod, token_length_normalized
from radixlm.lang.ir import (
    Expr,
    ExprList,
    Gen,
    MediaExpr,
    Placeholder,
    RoleBegin,
    RoleEnd,
    Select,
    SeparateReasoning,
    in_role,
    steps_of,
)
from radixlm.lang.program import Body, SglFunction

DTYPES = ("int", "float", "str", "bool")


@overload
def function(func: Body, num_api_spec_tokens: int | None = None) -> SglFunction: ...
@overload
def function(*, num_api_spec_tokens: int | None = None) -> Callable[[Body], SglFunction]: ...
def function(func: Body | None = None, num_api_spec_tokens: int | None = None) -> Any:
    """Make a program of a function whose first parameter, `s`, is the state that it appends to."""
    wrap = partial(SglFunction, num_api_spec_tokens=num_api_spec_tokens)
    return wrap if func is None else wrap(func)


def set_default_backend(backend: Any) -> None:
    global_config.default_backend = backend


def flush_cache(backend: Any = None) -> bool:
    """Empty the backend's prefix cache. False if there is no backend, or it has no cache."""
    return (backend or global_config.default_backend) is not None and find_backend(backend).flush_cache()


def get_server_info(backend: Any = None) -> dict[str, Any] | None:
    return find_backend(backend).get_server_info() if backend or global_config.default_backend else None


def gen(
    name: str | None = None,
    max_tokens: int | None = None,
    min_tokens: int | None = None,
    n: int | None = None,
    stop: str | Sequence[str] | None = None,
    stop_token_ids: Sequence[int] | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    ignore_eos: bool | None = None,
    return_logprob: bool | None = None,
    logprob_start_len: int | None = None,
    top_logprobs_num: int | None = None,
    return_text_in_logprobs: bool | None = None,
    dtype: type | str | None = None,
    choices: Sequence[str] | None = None,
    choices_method: ChoicesSamplingMethod | None = None,
    regex: str | None = None,
    json_schema: Any = None,
) -> Expr:
    """Have the model continue, and keep its text as the variable `name`. None takes the program's setting.

    `json_schema` is a string of JSON, a dict or a pydantic class. With `choices` this is `select`.
    """
    if isinstance(choices, Placeholder) or choices:
        return select(name, choices, temperature or 0.0, choices_method or token_length_normalized)
    if dtype is not None:
        dtype = getattr(dtype, "__name__", dtype)
        if dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}")
        if regex is not None:
            warnings.warn(f"dtype={dtype} replaces the regex; give only one of them", stacklevel=2)
            regex = None
    if json_schema is not None and (dtype is not None or regex is not None):
        raise ValueError("json_schema cannot be combined with a regex or a dtype; give only one of them")
    if isinstance(regex, str):
        re.compile(re.sub(r"\\[pP]\{[^}]*\}", "x", regex))  # servers know Unicode classes, and Python does not
    settings = {
        "max_new_tokens": max_tokens,
        "min_new_tokens": min_tokens,
        "n": n,
        "stop": stop,
        "stop_token_ids": stop_token_ids,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "frequency_penalty": frequency_penalty,
        "presence_penalty": presence_penalty,
        "ignore_eos": ignore_eos,
        "return_logprob": return_logprob,
        "logprob_start_len": logprob_start_len,
        "top_logprobs_num": top_logprobs_num,
        "return_text_in_logprobs": return_text_in_logprobs,
        "dtype": dtype,
        "regex": regex,
        "json_schema": _schema_text(json_schema),
    }
    # The step runs later, by when the caller may have changed a list.
    given = {key: list(v) if isinstance(v, list) else v for key, v in settings.items() if v is not None}
    return Gen(name, given)


def gen_int(name: str | None = None, max_tokens: int | None = None, *args: Any, **settings: Any) -> Expr:
    """`gen` of a whole number, which stays a string. It has no `min_tokens`."""
    return partial(gen, dtype=int)(name, max_tokens, None, *args, **settings)


def gen_string(name: str | None = None, max_tokens: int | None = None, *args: Any, **settings: Any) -> Expr:
    """`gen` of a string in double quotes, which it keeps. It has no `min_tokens`."""
    return partial(gen, dtype=str)(name, max_tokens, None, *args, **settings)


def select(
    name: str | None = None,
    choices: Sequence[str] | None = None,
    temperature: float = 0.0,
    choices_method: ChoicesSamplingMethod = token_length_normalized,
) -> Expr:
    """Append the choice that the model finds best, and keep it as the variable `name`."""
    if isinstance(choices, Placeholder):
        return Select(name, choices, temperature, choices_method)
    listed = [] if choices is None or isinstance(choices, str) else list(choices)
    if not listed or not all(isinstance(choice, str | Expr) for choice in listed):
        raise ValueError(f"choices must be a list of one or more strings; got {choices!r:.80}")
    return Select(name, listed, temperature, choices_method)


def image(expr: Any) -> Expr:
    """An image: a path, its file's bytes, a PIL image or a URL."""
    return MediaExpr("image", expr)


def video(path: Any, num_frames: int | None = None) -> Expr:
    """A video: a path, its file's bytes or a URL. Without `num_frames`, the server chooses the frames."""
    if isinstance(num_frames, int) and num_frames < 1:
        raise ValueError(f"num_frames must be at least 1, not {num_frames}")
    return MediaExpr("video", path, num_frames)


def separate_reasoning(expr: Expr, model_type: str | None = None) -> Expr:
    """Split the last variable of `expr`, `x`, into the answer `x` and `x_reasoning_content`.

    `model_type` names a reasoning parser; without it, the model's chat template implies one.
    """
    reasoning.check_format(model_type)
    steps = steps_of(expr)
    for end, step in reversed(list(enumerate(steps, 1))):
        if isinstance(step, Gen | Select) and step.name is not None:
            return ExprList((*steps[:end], SeparateReasoning(step.name, model_type), *steps[end:]))
    raise ValueError("separate_reasoning needs a gen or a select that has a name")


def system(expr: Expr | str | None = None) -> Expr:
    return in_role("system", expr)


def user(expr: Expr | str | None = None) -> Expr:
    return in_role("user", expr)


def assistant(expr: Expr | str | None = None) -> Expr:
    return in_role("assistant", expr)


system_begin, system_end = partial(RoleBegin, "system"), partial(RoleEnd, "system")
user_begin, user_end = partial(RoleBegin, "user"), partial(RoleEnd, "user")
assistant_begin, assistant_end = partial(RoleBegin, "assistant"), partial(RoleEnd, "assistant")


def _schema_text(schema: Any) -> Any:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if isinstance(schema, dict):
        return json.dumps(schema)
    if schema is None or isinstance(schema, str | Placeholder):
        return schema
    raise TypeError(f"json_schema takes a string of JSON, a dict or a pydantic class, not {schema!r:.80}")
