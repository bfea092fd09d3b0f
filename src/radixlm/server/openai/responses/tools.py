"""Shows every kind of Responses tool to the model as a function, and remembers which kind each one was."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from llguidance import regex_to_lark
from msgspec import Struct

from radixlm.engine.frontend.validation import parse
from radixlm.errors import RequestError
from radixlm.text.messages import function_tool, object_schema

MAX_GRAMMAR_CHARS = 1 << 16  # of all custom tools; escaping makes a grammar far longer
DEFAULT_NAMESPACE = "functions"
# How their types begin. Only OpenAI's own service could run these, so the model is not offered them.
HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock", "programmatic", "video")

TEXT = {"type": "string"}
TEXTS = {"type": "array", "items": TEXT}
# The client runs these. By type: the field of its call that holds the arguments, a description, and their schema.
BUILT_IN = {
    "tool_search": ("arguments", "Finds more tools.", object_schema({"query": TEXT}, "query")),
    "shell": ("action", "Runs shell commands.", object_schema({"commands": TEXTS}, "commands")),
    "local_shell": (
        "action",
        "Runs a program. command is its name, followed by its arguments.",
        object_schema(
            {"type": {"const": "exec"}, "command": TEXTS, "env": {"type": "object"}}, "type", "command", "env"
        ),
    ),
    "apply_patch": (
        "operation",
        "Creates, changes or deletes a file. diff has hunks that begin with @@, and lines that begin with +, - or a "
        "space. A new file has only + lines.",
        object_schema(
            {"type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": TEXT, "diff": TEXT},
            "type",
            "path",
        ),
    ),
}


class InputFormat(Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class ResponsesTool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "list[ResponsesTool]" = []
    execution: Literal["server", "client"] = "server"
    allowed_callers: list[str] | None = None

    @property
    def is_offered(self) -> bool:
        """Whether the model could call it, and the client run it."""
        is_hosted = self.type.startswith(HOSTED) or (self.type == "tool_search" and self.execution == "server")
        return not is_hosted and "direct" in (self.allowed_callers or ["direct"])


class OfferedTool(NamedTuple):
    type: str
    name: str
    namespace: str | None
    function: dict[str, Any]  # as the chat template takes it
    grammar: str | None = None  # of a custom tool's input, in Lark


def full_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return name if namespace in (None, "", DEFAULT_NAMESPACE) else f"{namespace}.{name}"


def read_tools(given: Iterable[dict[str, Any]]) -> dict[str, OfferedTool]:
    """The tools that are offered to the model, by their full names."""
    offered: dict[str, OfferedTool] = {}
    for fields in given:
        try:
            outer = parse(fields, ResponsesTool)
        except RequestError as error:
            raise RequestError("tools", str(error)) from None
        members, namespace = (outer.tools, outer.name) if outer.type == "namespace" else ([outer], None)
        for number, member in enumerate(each for each in members if each.is_offered):
            tool = _offer(member, namespace, outer.description if namespace and not number else None)
            if offered.setdefault(full_name(namespace, tool.name), tool) is not tool:
                raise RequestError("tools", "two tools have the same name")
    return offered


def input_grammars(tools: dict[str, OfferedTool]) -> dict[str, str]:
    grammars = {name: tool.grammar for name, tool in tools.items() if tool.grammar is not None}
    if sum(map(len, grammars.values())) > MAX_GRAMMAR_CHARS:
        raise RequestError("tools", f"the grammars of custom tools may have {MAX_GRAMMAR_CHARS} characters in all")
    return grammars


def _offer(tool: ResponsesTool, namespace: str | None, preface: str | None) -> OfferedTool:
    """`preface` is the namespace's description, which goes before that of its first tool."""
    name, description, schema, strict, grammar = tool.name, tool.description, tool.parameters, tool.strict, None
    if tool.type in BUILT_IN:
        _, our_description, our_schema = BUILT_IN[tool.type]
        name, description, schema, strict = tool.type, description or our_description, schema or our_schema, not schema
    elif tool.type == "custom":
        about = "The tool's whole input."
        if (format := tool.format) and format.type == "grammar":
            about += f" It must match this {format.syntax} grammar:\n{format.definition}"
            is_lark = format.syntax == "lark"
            grammar = format.definition if is_lark else f"start: /{regex_to_lark(format.definition, 'dw')}/"
        schema = object_schema({"input": TEXT | {"description": about}}, "input")
    elif tool.type != "function":
        raise RequestError("tools", f"the type {tool.type[:40]!r} is not supported here; send it as a function")
    if not name:
        raise RequestError("tools", f"a tool of the type {tool.type} needs a name")
    description = f"{preface}\n\n{description or ''}".rstrip() if preface else description
    function = function_tool(name=full_name(namespace, name), description=description, parameters=schema, strict=strict)
    return OfferedTool(tool.type, name, namespace, function, grammar)
