import json

import pytest
from jsonschema import Draft202012Validator

from ctxlab.agent import catalogue
from ctxlab.agent.catalogue import CatalogueError, all_tools, load_catalogue

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
MCP = {
    "name": "météo",
    "title": "Weather",
    "description": "Forecast.",
    "inputSchema": SCHEMA,
    "annotations": {},
}
TOOL = {"name": "météo", "description": "Forecast.", "input_schema": SCHEMA}


def save(path, content, encoding="utf-8"):
    path.write_text(
        content if isinstance(content, str) else json.dumps(content, ensure_ascii=False), encoding
    )
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        {"tools": [MCP]},
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [MCP]}},
        [MCP],
        {"tools": [TOOL | {"title": "Weather", "output_schema": SCHEMA, "meta": None}], "next_cursor": None},
        [TOOL],
        {"model": "claude-sonnet-5-6", "messages": [], "tools": [TOOL]},
    ],
)
def test_every_shape_reads_alike(tmp_path, content, encoding):
    assert load_catalogue(save(tmp_path / "weather.json", content, encoding)) == {"weather": [TOOL]}


def test_a_messages_array_keeps_its_own_fields_and_built_in_tools(tmp_path):
    tools = [TOOL | {"strict": True}, {"type": "bash_20250124", "name": "bash"}]
    assert all_tools(load_catalogue(save(tmp_path / "a.json", tools))) == tools


def test_a_null_description_is_no_description(tmp_path):
    path = save(tmp_path / "a.json", [MCP | {"description": None}])
    assert all_tools(load_catalogue(path)) == [{"name": "météo", "input_schema": SCHEMA}]


def test_a_folder_reads_only_its_own_json_files(tmp_path):
    save(tmp_path / "A.JSON", [TOOL])
    save(tmp_path / "b.json", {"tools": []})
    (tmp_path / "old.json").mkdir()
    for clutter in ("._A.json", "README.md", "old.json/a.json"):
        save(tmp_path / clutter, "not JSON")
    assert load_catalogue(str(tmp_path)) == {"A": [TOOL], "b": []}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid JSON"),
        ('{"tools": [\n{"name": ', "line 2"),
        pytest.param("[" * 100_000, "recursion", id="deep"),
        ({"servers": {}}, "expected a list of tools"),
        ({"jsonrpc": "2.0", "error": {"message": "Method not found"}}, "Method not found"),
        (["search"], "tool 1"),
        ([TOOL | {"name": " "}], "tool 1"),
        ([{"type": "mcp_toolset", "mcp_server_name": "a"}], "tool 1 only points to an MCP server"),
        ([{"name": "bare"}], "'bare' has no"),
        ([MCP | {"inputSchema": "{}"}], "'météo' has no"),
        ([TOOL | {"description": ["a"]}], "description of 'météo'"),
        pytest.param(
            [TOOL | {"input_schema": json.loads('{"a":' * 200 + "1" + "}" * 200)}], "nested", id="nested"
        ),
        pytest.param("[" + "{}," * 2_000_000 + "{}]", "4,000,000 JSON values", id="empty objects"),
        pytest.param("[" + "{}," * 100_000 + "{}]", "100,000 tools", id="many"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(tmp_path, content, cause):
    with pytest.raises(CatalogueError, match=cause) as caught:
        load_catalogue(save(tmp_path / "broken.json", content))
    assert "broken.json" in str(caught.value)


def test_a_bad_file_is_named_and_blocks_no_other(tmp_path):
    for name, content in {"a": [TOOL], "b": "{"}.items():
        save(tmp_path / f"{name}.json", content)
    (tmp_path / "c.json").symlink_to("nowhere")
    with pytest.warns(UserWarning, match="Left out of every total") as caught:
        assert load_catalogue(tmp_path) == {"a": [TOOL]}
    assert ["b.json" in str(caught[0].message), "c.json" in str(caught[1].message)] == [True, True]


@pytest.mark.parametrize("bad", ["search", MCP, {"type": "mcp_toolset", "mcp_server_name": "a"}])
def test_a_bad_tool_is_named_and_blocks_no_other(tmp_path, bad):
    with pytest.warns(UserWarning, match="1 of 2 tools are left out of every total: tool 2"):
        assert load_catalogue(save(tmp_path / "a.json", [TOOL, bad])) == {"a": [TOOL]}


def test_two_servers_may_share_a_name(tmp_path):
    issues, web = TOOL | {"name": "list_issues"}, {"type": "web_search_20250305", "name": "web_search"}
    save(tmp_path / "git hub.json", [issues, web, TOOL | {"name": "sentry__list_issues"}])
    save(tmp_path / "sentry.json", [issues, web])
    assert [tool["name"] for tool in all_tools(load_catalogue(tmp_path))] == [
        "git_hub__list_issues",
        "web_search",
        "sentry__list_issues",
        "sentry__list_issues_",
    ]


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf", "allOf"])
def test_a_schema_that_the_api_refuses_is_counted_with_a_warning(tmp_path, keyword):
    tool = TOOL | {"input_schema": SCHEMA | {keyword: [{"required": ["city"]}]}}
    with pytest.warns(UserWarning, match=f"refuse 'météo'.*{keyword} cannot be at the top"):
        assert load_catalogue(save(tmp_path / "a.json", [tool])) == {"a": [tool]}


def test_nothing_to_read_and_too_much(tmp_path, monkeypatch):
    with pytest.raises(CatalogueError, match=r"no \.json files"):
        load_catalogue(tmp_path)
    with pytest.raises(CatalogueError, match=r"absent\.json"):
        load_catalogue(tmp_path / "absent.json")
    monkeypatch.setattr(catalogue, "MAX_BYTES", 10)
    with pytest.raises(CatalogueError, match="larger than the limit"):
        load_catalogue(save(tmp_path / "big.json", [TOOL]))


@pytest.mark.parametrize("cursor", ["nextCursor", "next_cursor"])
def test_one_page_of_a_longer_list_is_pointed_out(tmp_path, cursor):
    with pytest.warns(UserWarning, match="one page"):
        assert load_catalogue(save(tmp_path / "a.json", {"tools": [MCP], cursor: "2"})) == {"a": [TOOL]}


def test_the_example_catalogue_is_valid():
    example = load_catalogue()
    assert list(example) == ["github", "grafana", "sentry", "slack", "splunk"]
    assert len({tool["description"] for tool in all_tools(example)}) == 130
    for tool in all_tools(example):
        Draft202012Validator.check_schema(tool["input_schema"])
        assert set(tool["input_schema"].get("required", [])) <= set(tool["input_schema"]["properties"])


def test_real_catalogues_load(shared):
    assert len(all_tools(load_catalogue(shared / "tools"))) == 430
    counts = [len(all_tools(load_catalogue(path))) for path in sorted(shared.glob("tools/retrieval/*.json"))]
    assert counts == [457, 150, 527]
