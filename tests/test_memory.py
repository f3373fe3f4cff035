import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest
from anthropic.tools import ToolError

from ctxlab.agent.memory import MAX_CHARACTERS, memory_tool


@pytest.fixture
def memory(tmp_path):
    """A store with one note, beside a private file that two symbolic links in the store lead to."""
    tool = memory_tool(tmp_path)
    tool.call({"command": "create", "path": "/memories/sub/note.txt", "file_text": "keep"})
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/private.txt").write_text("keep out")
    (tmp_path / "memories/folder-link").symlink_to(tmp_path / "outside")
    (tmp_path / "memories/file-link").symlink_to(tmp_path / "outside/private.txt")
    return lambda command, **fields: tool.call({"command": command, **fields})


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("[!.]*")}


def every_command(path):
    return [
        ("view", {"path": path}),
        ("create", {"path": path, "file_text": "new"}),
        ("str_replace", {"path": path, "old_str": "keep", "new_str": "new"}),
        ("insert", {"path": path, "insert_line": 0, "insert_text": "new"}),
        ("rename", {"old_path": "/memories/sub/note.txt", "new_path": path}),
        ("rename", {"old_path": path, "new_path": "/memories/moved"}),
        ("delete", {"path": path}),
    ]


def test_each_command_works_on_real_files(memory, tmp_path):
    memory("create", path="/memories/a..b.txt", file_text="port 80\n")
    memory("str_replace", path="/memories/a..b.txt", old_str="80", new_str="8443")
    memory("insert", path="/memories/a..b.txt", insert_line=0, insert_text="café")
    memory("rename", old_path="/memories/a..b.txt", new_path="/memories/b.txt")
    memory("delete", path="/memories/sub")
    assert (tmp_path / "memories/b.txt").read_text(encoding="utf-8") == "café\nport 8443\n"
    assert memory("view", path="/memories/b.txt", view_range=[2, 2]).endswith("2\tport 8443")
    assert [line.split("\t")[1] for line in memory("view", path="/memories/").splitlines()[2:]] == [
        "/memories/b.txt"
    ]


@pytest.mark.parametrize(
    "path",
    [
        "/memoriessub",
        "/memoriessub/note.txt",
        "/memories/..",
        "/memories/a/../b.txt",
        "/memories/../outside/private.txt",
        "/memories/%2e%2e/outside",
        "/memories/..\\outside",
        "/memories/a\0",
        "memories/sub",
        "",
        "/memories/folder-link/private.txt",
        "/memories/folder-link/new.txt",
    ],
)
def test_a_bad_path_is_refused_by_every_command_and_changes_nothing(memory, tmp_path, path):
    before = contents(tmp_path)
    for command, fields in every_command(path):
        with pytest.raises(ToolError):
            memory(command, **fields)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("link", ["/memories/file-link", "/memories/folder-link"])
def test_a_link_can_be_deleted_but_never_followed(memory, tmp_path, link):
    before = contents(tmp_path / "outside")
    for command, fields in every_command(link)[:5]:
        with pytest.raises(ToolError):
            memory(command, **fields)
    memory("delete", path=link)
    assert contents(tmp_path / "outside") == before


@pytest.mark.parametrize("path", ["/memories", "/memories/", "/memories/.", "/memories//"])
def test_the_store_itself_cannot_be_deleted(memory, tmp_path, path):
    with pytest.raises(ToolError):
        memory("delete", path=path)
    assert (tmp_path / "memories/sub/note.txt").exists()


@pytest.mark.parametrize(
    ("command", "fields", "cause"),
    [
        ("erase", {}, "'erase' is not one of"),
        ("create", {"path": "/memories/a"}, "'file_text' is a required"),
        ("str_replace", {"path": "/memories/sub/note.txt", "old_str": "", "new_str": "x"}, "old_str: ''"),
        ("view", {"path": 7}, "path: 7 is not of type"),
        ("create", {"path": "/memories/a", "file_text": "x" * MAX_CHARACTERS}, "at most 1,000,000"),
    ],
)
def test_a_malformed_command_is_told_why(memory, command, fields, cause):
    with pytest.raises(ToolError, match=cause):
        memory(command, **fields)


def test_an_ambiguous_edit_does_not_flood_the_context(memory):
    memory("create", path="/memories/list", file_text="- item\n" * 2_000)
    with pytest.raises(ToolError, match="Multiple occurrences") as refusal:
        memory("str_replace", path="/memories/list", old_str="item", new_str="done")
    assert len(refusal.value.content) <= 1_000


def test_a_huge_file_is_viewed_in_parts(memory, tmp_path):
    (tmp_path / "memories/big").write_text("first\n" + "x" * MAX_CHARACTERS)
    with pytest.raises(ToolError, match="view_range"):
        memory("view", path="/memories/big")
    assert memory("view", path="/memories/big", view_range=[1, 1]).endswith("first")


def test_only_claude_gets_the_built_in_definition(tmp_path):
    assert memory_tool(tmp_path).definition == {"type": "memory_20250818", "name": "memory"}
    assert "file_text" in memory_tool(tmp_path, builtin=False).definition["input_schema"]["properties"]


def tick_off(folder, numbers):
    tool = memory_tool(folder)
    for n in numbers:
        edit = {"path": "/memories/todo", "old_str": f"[ ] {n}.", "new_str": f"[x] {n}."}
        tool.call({"command": "str_replace", **edit})


PROCESSES = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("fork"))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("pool", [ThreadPoolExecutor, PROCESSES], ids=["threads", "processes"])
def test_two_editors_of_one_file_keep_every_edit(tmp_path, pool):
    todo = "".join(f"[ ] {n}.\n" for n in range(100))
    memory_tool(tmp_path).call({"command": "create", "path": "/memories/todo", "file_text": todo})
    with pool(2) as editors:
        list(editors.map(tick_off, [tmp_path] * 2, [range(0, 100, 2), range(1, 100, 2)]))
    assert (tmp_path / "memories/todo").read_text() == todo.replace("[ ]", "[x]")
