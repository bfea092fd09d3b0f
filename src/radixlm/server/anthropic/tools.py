"""Converts Anthropic's tools to the functions that chat templates take."""

import json
from typing import Any

from msgspec import Struct

from radixlm.errors import RequestError
from radixlm.text.messages import function_tool, object_schema

# Types without their dates. Only Anthropic's own service could run these, so the model is not offered them.
HOSTED = ("web_search", "web_fetch", "code_execution", "advisor", "tool_search_tool", "mcp_toolset", "wait")

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
PAIR = {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 2}
EDITS = ["view", "create", "str_replace", "insert"]
EDIT_FIELDS = {"path": TEXT, "view_range": PAIR, "file_text": TEXT, "old_str": TEXT, "new_str": TEXT}
EDIT_FIELDS |= {"insert_line": INTEGER, "insert_text": TEXT}
EDIT_HELP = (
    "view shows a folder, or a file's lines (view_range, from 1). create writes file_text. str_replace replaces the "
    "one occurrence of old_str with new_str. insert puts insert_text after line insert_line."
)
ACTIONS = "screenshot cursor_position key type mouse_move left_click right_click middle_click double_click"
ACTIONS += " triple_click left_click_drag scroll wait"
# The client runs these, but sends no schema, as Anthropic's models know them from their training.
TYPED = {
    "bash": (
        "Runs a command in a bash session that lasts between calls. restart starts a new session instead.",
        object_schema({"command": TEXT, "restart": {"type": "boolean"}}),
    ),
    "text_editor": (
        f"Views and edits files. {EDIT_HELP}",
        object_schema({"command": {"enum": EDITS}} | EDIT_FIELDS, "command", "path"),
    ),
    "memory": (
        f"Keeps notes between conversations, in files under /memories. {EDIT_HELP} delete removes path. "
        "rename moves old_path to new_path.",
        object_schema(
            {"command": {"enum": [*EDITS, "delete", "rename"]}} | EDIT_FIELDS | {"old_path": TEXT, "new_path": TEXT},
            "command",
        ),
    ),
    "computer": (
        "Uses the mouse and keyboard of a screen of {width} by {height} pixels. coordinate is [x, y], text is what to "
        "type or a key such as ctrl+s, and duration is in seconds.",
        object_schema(
            {"action": {"enum": ACTIONS.split()}, "coordinate": PAIR, "start_coordinate": PAIR, "text": TEXT}
            | {"scroll_direction": {"enum": ["up", "down", "left", "right"]}, "scroll_amount": INTEGER}
            | {"duration": {"type": "number"}},
            "action",
        ),
    ),
}


class ToolParam(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None
    allowed_callers: list[str] | None = None
    defer_loading: bool | None = None
    display_width_px: int = 0
    display_height_px: int = 0

    @property
    def is_offered(self) -> bool:
        """Whether the model could call it, and the client run it."""
        return not (self.type or "").startswith(HOSTED) and "direct" in (self.allowed_callers or ["direct"])

    def definition(self) -> dict[str, Any]:
        description, schema = self.description, self.input_schema
        if typed := TYPED.get((self.type or "").rpartition("_")[0]):
            description, schema = typed[0].format(width=self.display_width_px, height=self.display_height_px), typed[1]
        elif self.type not in (None, "custom"):
            problem = f"the type {self.type!s:.40} is not supported; send each of its tools with an input_schema"
            raise RequestError("tools", problem)
        if not self.name or schema is None:
            raise RequestError("tools", "each tool needs a name and an input_schema")
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples or ()]
        description = "\n".join(filter(None, (description, *examples))) if examples else description
        return function_tool(name=self.name, description=description, parameters=schema, strict=self.strict)
