"""The SDK's memory tool on a real folder, behind the checks that it lacks.

The SDK keeps every path inside the folder, symbolic links included. But it tests the `/memories` prefix as a
string, so deleting `/memoriessub` deletes `/memories/sub`, and it checks neither fields nor sizes.
It also edits by reading and then rewriting a file, so two editors at once lose each other's changes.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import cast
from urllib.parse import unquote

from anthropic.tools import ToolError
from anthropic.tools.memory import BetaLocalFilesystemMemoryTool
from filelock import FileLock

from ctxlab.accounting.content import Json
from ctxlab.agent.loop import Tool, check_input

MAX_CHARACTERS = 1_000_000  # In one command or one result: about 400,000 tokens.
MAX_ERROR_CHARACTERS = 1_000
REQUIRED = {
    "view": ["path"],
    "create": ["path", "file_text"],
    "str_replace": ["path", "old_str", "new_str"],
    "insert": ["path", "insert_line", "insert_text"],
    "delete": ["path"],
    "rename": ["old_path", "new_path"],
}
SCHEMA: Json = {
    "type": "object",
    "properties": {
        "command": {"type": "string", "enum": list(REQUIRED)},
        **{field: {"type": "string"} for fields in REQUIRED.values() for field in fields},
        "old_str": {"type": "string", "minLength": 1},
        "insert_line": {"type": "integer"},
        "view_range": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2},
    },
    "required": ["command"],
}
DESCRIPTION = "Keep notes in files under /memories. They outlast this conversation."


def memory_tool(folder: str | Path, *, builtin: bool = True) -> Tool:
    """Memory kept in `folder/memories`. Only Claude knows the built-in definition; others need the schema."""
    store = BetaLocalFilesystemMemoryTool(str(Path(folder).expanduser().absolute()))
    lock_file = store.memory_root.resolve().with_name(".memories.lock")  # Out of the model's reach.

    def call(command: Json) -> str:
        try:
            check_command(command)
            with nullcontext() if command["command"] == "view" else FileLock(lock_file):
                result = cast(str, store.call(command))
        except ToolError as error:  # For an ambiguous edit, the SDK lists every line that matches.
            raise ToolError(str(error)[:MAX_ERROR_CHARACTERS]) from None
        if command["command"] == "view" and len(result) > MAX_CHARACTERS:
            raise ToolError(f"That is over {MAX_CHARACTERS:,} characters. Ask for a part with view_range.")
        return result

    spelt_out = {"name": "memory", "description": DESCRIPTION, "input_schema": SCHEMA}
    return Tool(dict(store.to_dict()) if builtin else spelt_out, call)


def check_command(command: Json) -> None:
    check_input(command, SCHEMA)
    fields = REQUIRED[command["command"]]
    check_input(command, {"required": fields})
    if sum(len(str(command[field])) for field in fields) > MAX_CHARACTERS:
        raise ToolError(f"A memory command may hold at most {MAX_CHARACTERS:,} characters.")
    for field in fields:
        if field.endswith("path"):
            check_path(command[field])


def check_path(path: str) -> None:
    """Compare whole segments, and refuse `..` in any spelling that other software might act on."""
    if path.split("/")[:2] != ["", "memories"] or ".." in unquote(path).replace("\\", "/").split("/"):
        raise ToolError(f"The path must be /memories or lie under /memories/, with no '..' in it: {path}")
