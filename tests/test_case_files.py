"""Files of cases, as people save them."""

import pandas as pd
import pytest

from ctxlab.experiments import case_files
from ctxlab.experiments.case_files import read_cases

CASES = [{"question": "Which gate, café?", "answer": "007"}, {"question": "Who?", "answer": None}]
FILES = {
    "plain.csv": 'question,answer\n"Which gate, café?",007\nWho?,\n',
    "excel.csv": "\ufeffsep=;\r\nMine;\r\n Question ;ANSWER;\r\nWhich gate, café?; 007;\r\n;;\r\nWho?\r\n",
    "tabs.txt": "text\tanswer\nWhich gate, café?\t007\ntext\tanswer\nWho?\t\n",
    "list.json": '[{"question": "Which gate, café?", "answer": "007"}, {"question": "Who?"}]',
    "held.json": '{"v": 1, "all": [{"text": "Which gate, café?", "answer": "007"}, {"text": "Who?"}]}',
    "lines.jsonl": '{"question": "Which gate, café?", "answer": "007"}\n\n{"question": "Who?"}',
}


def read(source):
    return read_cases(source, ["question|text", "answer"], may_be_empty=["answer"])


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_the_same_however_it_was_saved(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read(tmp_path / name) == CASES


def test_so_do_a_list_and_a_dataframe():
    assert read(CASES) == read(pd.DataFrame(CASES)) == CASES


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"q,a\n1,2", "needs a header row with the columns question and answer"),
     (b"question,answer\n,2", "line 2: there is no question"), (b"question,answer\n", "holds no cases"),
     (b"question,answer\nWhy, then?,2", "line 2: more cells"), (b"question,answer\ncaf\xe9,2", "CSV UTF-8"),
     (b'question,answer\n"Why?,2\nHow?,3', "cannot be read"),
     (b"question,answer,Answer\na,b,c", "two columns"),
     (b'[{"question": "Why?"}]', "no field 'answer'"), (b'["Why?"]', "item 1: expected"),
     (b"[{", "cannot be read"), (b"x" * 1_001, "is over")],
)  # fmt: skip
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(content, words, tmp_path, monkeypatch):
    monkeypatch.setattr(case_files, "MAX_BYTES", 1_000)
    (tmp_path / "cases").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        read(tmp_path / "cases")


def test_two_other_names_for_one_column_are_refused():
    with pytest.raises(
        ValueError, match=r"columns query and prompt. Rename the one that you mean to request"
    ):
        read_cases([{"query": "Join them", "prompt": "Be brief"}], ["request|query|prompt"])


def test_a_broken_json_file_is_not_asked_for_a_header_row(tmp_path):
    (tmp_path / "cases.json").write_text("// Exported\n[]", encoding="utf-8")
    with pytest.raises(ValueError, match="cannot be read: Expecting value: line 1"):
        read(tmp_path / "cases.json")
