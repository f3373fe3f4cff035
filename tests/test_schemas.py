"""The schemas that make the API refuse a whole tool list."""

import json

import anthropic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

import ctxlab
from ctxlab.accounting import schemas
from ctxlab.agent.catalogue import load_catalogue

KEYWORDS = schemas._Keywords.__struct_encode_fields__
META_SCHEMA = Draft202012Validator(Draft202012Validator.META_SCHEMA)
VALUES = [None, True, -1, 0, 2, 2.0, 2.5, "string", "text", [], {}, ["null"], ["null", "null"], [{}], [7]]
VALUES += [{"a": {}}, {"a": 7}, {"a": ["b"]}, {"type": "text"}]


def send(properties):
    tools = [{"name": "find", "input_schema": {"type": "object", "properties": properties}}]
    return ctxlab.connect("simulated").messages.create(
        model="claude-opus-5", max_tokens=50, tools=tools, messages=[{"role": "user", "content": "Hi"}]
    )


@pytest.mark.parametrize(
    ("properties", "cause"),
    [
        ({"filter[name]": {}}, "the key .*filter"),
        ({"$top": {}}, "the key .*top"),
        ({"a" * 65: {}}, "1 to 64"),
        ({"count": {"minimum": 0, "exclusiveMinimum": True}}, "2020-12.*exclusiveMinimum"),
        ({"point": {"items": [{"type": "number"}]}}, "2020-12.*items"),
        ({"name": {"type": "string", "required": True}}, "2020-12.*required"),
    ],
)
def test_the_simulator_refuses_it_and_the_catalogue_warns(tmp_path, properties, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause):
        send(properties)
    listed = {"name": "find", "inputSchema": {"type": "object", "properties": properties}}
    (tmp_path / "server.json").write_text(json.dumps({"tools": [listed]}))
    with pytest.warns(UserWarning, match=cause):
        load_catalogue(tmp_path / "server.json")


def test_only_the_keys_at_the_top_are_restricted():
    assert send({"a" * 64: {"properties": {"$top": {}}}, "user.name-2": True}).stop_reason == "end_turn"


@pytest.mark.parametrize("keyword", KEYWORDS)
def test_each_keyword_takes_what_the_meta_schema_takes(keyword):
    for value in VALUES:
        schema = {keyword: value}
        assert (schemas.schema_fault(schema) is None) == META_SCHEMA.is_valid(schema), schema


@settings(max_examples=200)
@given(st.lists(st.sampled_from(KEYWORDS), min_size=2, max_size=3), st.sampled_from(VALUES))
def test_and_at_any_depth(path, schema):
    for keyword in path:
        schema = {keyword: schema}
    assert (schemas.schema_fault(schema) is None) == META_SCHEMA.is_valid(schema)
