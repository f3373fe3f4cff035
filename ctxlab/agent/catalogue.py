"""Read tool catalogues as people save them, and hand them on in the shape the Messages API takes."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ctxlab.accounting.shapes import definition_faults
from ctxlab.paths import DATA

type Catalogue = dict[str, list[dict[str, Any]]]  # Each server's tools, by the name of its file.

EXAMPLE = DATA / "tools" / "catalogue"
# Our own limits. 10,000 real tools, the most that the API takes, are about 10 MB and 400,000 values.
MAX_BYTES = 100_000_000
MAX_VALUES = 4_000_000
MAX_TOOLS = 100_000
MAX_DEPTH = 100
# Fields that mark a tool as MCP's. A Python client may save them in snake case, `input_schema` among them.
_MCP_FIELDS = {"inputSchema", "title", "annotations", "icons", "output_schema", "execution", "meta", "_meta"}


class CatalogueError(ValueError):
    """A catalogue that cannot be used. The message names the file and the cause."""


def load_catalogue(path: str | Path = EXAMPLE) -> Catalogue:
    """Read one JSON file, or each JSON file directly inside a folder. By default, ctxlab's example.

    A file holds an MCP `tools/list` result, the JSON-RPC reply around one, a Messages `tools` array,
    or a whole request with one. A file or a tool that cannot be read is left out with a warning; it is
    an error if no file can be. A name that two servers share becomes `server__name` in both.
    """
    path = Path(path).expanduser()
    inside = (file for file in path.glob("[!.]*.json", case_sensitive=False) if not file.is_dir())
    files = sorted(inside) if path.is_dir() else [path]
    if not files:
        raise CatalogueError(f"{path}: the folder has no .json files.")

    catalogue: Catalogue = {}
    unread = []
    for file in files:
        try:
            tools, notes = _read(file)
        except (OSError, ValueError, RecursionError) as error:
            unread.append(f"{file}: {error}")
            continue
        catalogue.setdefault(file.stem, []).extend(tools)
        for note in notes:
            warnings.warn(f"{file}: {note}", stacklevel=2)
    if not catalogue:
        raise CatalogueError("\n".join(unread))
    for fault in unread:
        warnings.warn(f"Left out of every total: {fault}", stacklevel=2)
    return _with_distinct_names(catalogue)


def all_tools(catalogue: Mapping[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Every server's tools in one list, ready for `tools=`."""
    return [tool for tools in catalogue.values() for tool in tools]


def sendable(tools: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tools as the API accepts them, all loaded: no search tool, no cache breakpoint, and `api_name`s.

    One that the API would still refuse is left out, with a warning.
    """
    kept: dict[str, dict[str, Any]] = {}
    for number, given in enumerate(tools, 1):
        tool = _definition(given, number)
        tool = {key: value for key, value in tool.items() if key not in ("defer_loading", "cache_control")}
        name = tool["name"] = api_name(tool["name"])
        if name in kept:
            raise CatalogueError(f"Two tools would be sent as {name!r}. Rename one.")
        if not _is_built_in(tool) and (faults := list(definition_faults(tool))):
            warnings.warn(f"Left out, since the API would refuse it: {name!r}. {faults[0]}", stacklevel=2)
        elif not str(tool.get("type")).startswith("tool_search_tool"):
            kept[name] = tool
    return list(kept.values())


def api_name(name: str) -> str:
    """MCP allows names that the API does not, such as `files.read`. Like MCP clients, write `files_read`."""
    return re.sub("[^A-Za-z0-9_-]", "_", name)


def _with_distinct_names(catalogue: Catalogue) -> Catalogue:
    """The API refuses a name used twice. Like MCP clients, put the server's name in front."""
    uses = Counter(tool["name"] for tool in all_tools(catalogue))
    distinct: Catalogue = {server: [] for server in catalogue}
    built_in = set()
    for server, tools in catalogue.items():
        for tool in tools:
            name = tool["name"]
            if _is_built_in(tool):  # Its name is fixed, and a request needs it only once.
                if name in built_in:
                    continue
                built_in.add(name)
            elif uses[name] > 1:
                name = f"{api_name(server)}__{name}"
                while name in uses:
                    name += "_"
                uses[name] = 1
            distinct[server].append(tool | {"name": name})
    return distinct


def _is_built_in(tool: dict[str, Any]) -> bool:
    """Such as bash or web search, whose schema the API has."""
    return tool.get("type") not in (None, "custom", "function")


def _read(file: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """A file's tools, and what its owner should know about them."""
    entries, notes = _entries(file)
    tools: dict[str, dict[str, Any]] = {}
    faults = []
    for number, entry in enumerate(entries, start=1):
        try:
            tool = _definition(entry, number)
            if tools.setdefault(tool["name"], tool) is not tool:
                raise ValueError(f"tool {number} is a second {tool['name']!r}.")
        except ValueError as error:
            faults.append(str(error))
    causes = " ".join(faults[:5])
    if faults and not tools:
        raise ValueError(causes)
    if faults:
        notes.append(f"{len(faults):,} of {len(entries):,} tools are left out of every total: {causes}")
    for name, tool in tools.items():
        for fault in () if _is_built_in(tool) else definition_faults(tool):
            if not fault.startswith("name"):  # MCP allows more names than the API, and clients respell them.
                notes.append(f"the API would refuse {name!r}. {fault}")
    return list(tools.values()), notes


def _entries(file: Path) -> tuple[list[object], list[str]]:
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"the file is larger than the limit of {MAX_BYTES // 1_000_000} MB.")
    data, notes = file.read_bytes(), []
    if sum(map(data.count, b",[{")) > MAX_VALUES:  # Parsing takes memory by the value, not by the byte.
        raise ValueError(f"the file holds more than the limit of {MAX_VALUES:,} JSON values.")
    try:
        found = json.loads(data)
    except ValueError as error:
        raise ValueError(f"not valid JSON: {error}.") from None
    if isinstance(found, dict) and found.get("error"):
        raise ValueError(f"it holds an error, not tools: {found['error']}")
    if isinstance(found, dict):
        found = found.get("result", found)
    if isinstance(found, dict):
        if found.get("nextCursor") or found.get("next_cursor"):
            notes.append("this is one page of a longer list: it has a nextCursor.")
        found = found.get("tools")
    if not isinstance(found, list):
        raise ValueError('expected a list of tools, {"tools": [...]} or {"result": {"tools": [...]}}.')
    if len(found) > MAX_TOOLS:
        raise ValueError(f"the file lists more than the limit of {MAX_TOOLS:,} tools.")
    return found, notes


def _definition(entry: object, number: int) -> dict[str, Any]:
    if isinstance(entry, dict) and entry.get("type") == "mcp_toolset":
        raise ValueError(f"tool {number} only points to an MCP server. Save that server's tools/list result.")
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str) or not entry["name"].strip():
        raise ValueError(f'tool {number} is not an object with a "name".')
    tool = {key: value for key, value in entry.items() if value is not None}
    if _MCP_FIELDS & entry.keys():  # The API takes only these three of an MCP tool's fields.
        tool = {key: tool[key] for key in ("name", "description") if key in tool}
        tool["input_schema"] = entry.get("inputSchema", entry.get("input_schema"))
    if not isinstance(tool.get("description", ""), str):
        raise ValueError(f"the description of {tool['name']!r} is not text.")
    if not isinstance(tool.get("input_schema", {} if _is_built_in(tool) else None), dict):
        raise ValueError(f'{tool["name"]!r} has no "inputSchema" or "input_schema" object.')
    if _deeper_than(MAX_DEPTH, tool):
        raise ValueError(f"{tool['name']!r} is nested more than {MAX_DEPTH} deep.")
    return tool


def _deeper_than(depth: int, value: object) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_deeper_than(depth - 1, member) for member in members)
