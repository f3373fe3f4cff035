import pytest

from ctxlab.accounting.tokens import text_tokens
from ctxlab.agent.skills import EXAMPLES, levels, problems, read_skills
from ctxlab.experiments.triggers import description_styles, trigger_trials

MODEL = "claude-sonnet-5-6"
CLEAN = "---\nname: notes\ndescription: Takes notes. Use when asked to.\n---\n\nWrite.\n\n---\n\nStop.\n"


def write(folder, text=CLEAN, **fields):
    folder.mkdir(parents=True, exist_ok=True)
    if fields:
        fields = {"name": "notes", "description": "Takes notes.", **fields}
        body = fields.pop("body", "Write.")
        text = "---\n" + "".join(f"{key}: {value}\n" for key, value in fields.items()) + f"---\n{body}"
    (folder / "SKILL.md").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def test_the_example_library_keeps_every_limit():
    skills = read_skills(EXAMPLES)
    assert len(skills) == 6
    assert problems(skills, MODEL) == []


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("---\nname", "--- \nname"),
        CLEAN.replace("Takes notes. ", ">\n  Takes notes.\n  "),
        CLEAN.replace("name: notes", "# ours\nname: 'notes'\nmetadata:\n  tags: [a, b]"),
        CLEAN.replace("name: notes", 'name: "notes"\nargument-hint: [ticket] [owner]'),
        CLEAN.replace("description: Takes notes. ", "hint: [a] [b]\ndescription: >\n  Takes notes.\n  "),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    (skill,) = read_skills(write(tmp_path, text) / "SKILL.md")
    assert (skill.name, skill.description) == ("notes", "Takes notes. Use when asked to.")
    assert skill.body == "Write.\n\n---\n\nStop."


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"name": "a" * 64, "description": "d" * 1_024}, None),
        ({"name": "2024", "description": "For a < b and c > d"}, None),
        ({"name": ""}, None),
        ({"name": "a" * 65}, "over 64"),
        ({"name": "My_Notes"}, "only lowercase"),
        ({"name": "ask-claude"}, "reserved"),
        ({"description": ""}, "description is missing"),
        ({"description": "d" * 1_025}, "over 1,024"),
        ({"description": "Use <b>now</b>"}, "XML"),
        ({"when_to_use": "w" * 1_530}, "1,536"),
        ({"body": "word " * 6_000}, "5,000 tokens"),
    ],
)
def test_each_limit_is_checked(tmp_path, fields, problem):
    found = problems(read_skills(write(tmp_path / "notes", **fields)), MODEL)
    assert [problem in line for line in found] == ([True] if problem else [])


def test_limits_on_the_whole_library_are_checked(tmp_path):
    for number in range(21):
        write(tmp_path / f"s{number}", name=f"s{number % 20}", description="word " * 150)
    with (tmp_path / "s3" / "video.bin").open("wb") as file:
        file.truncate(30_000_001)
    found = "\n".join(problems(read_skills(tmp_path), "claude-haiku-4-5"))
    for expected in ("s3: files are over the 30 MB", "2 Skills are named 's0'", "takes 20", "past 2,000"):
        assert expected in found


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("---\nname: a\n", "no closing line"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        pytest.param("x" * 1_000_001, "at most 1,000,000 bytes", id="huge"),
    ],
)
def test_a_broken_skill_is_named_and_hides_no_other(tmp_path, text, cause):
    write(tmp_path / "bad", text)
    write(tmp_path / "good")
    skills = read_skills(tmp_path)
    (problem,) = problems(skills, MODEL)
    assert str(tmp_path / "bad") in problem
    assert cause in problem
    assert skills[1].name == "notes"
    with pytest.warns(UserWarning, match=f"Left out of every total.*{cause}"):
        assert list(levels(skills, MODEL).index) == ["notes"]


def test_a_link_to_a_skill_that_has_gone_is_reported(tmp_path):
    (tmp_path / "gone").symlink_to("nowhere")
    write(tmp_path / "good")
    (problem,) = problems(read_skills(tmp_path), MODEL)
    assert str(tmp_path / "gone") in problem


@pytest.mark.parametrize(
    ("text", "listed"),
    [
        ("---\ndescription: Takes notes. Use when: asked\n---\nGo.", "Takes notes. Use when: asked"),
        ("---\ndescription: Use when: asked,\n  or told\nmodel: opus\n---\n", "Use when: asked, or told"),
        ("---\ndescription: [draft] Takes notes\n---\n", "[draft] Takes notes"),
        ("---\ndescription: [a, b]\n---\n", "[a, b]"),
        ("---\n---\n\nTake notes.\nThen stop.", "Take notes."),
        ("Take notes.\nThen stop.", "Take notes."),
        pytest.param(f"---\ndescription: {'word ' * 400}\n---\n", ("word " * 400)[:1_536], id="cut"),
    ],
)
def test_what_claude_code_lists_is_what_is_counted(tmp_path, text, listed):
    counted = levels(read_skills(write(tmp_path / "notes", text)), MODEL)
    assert counted["metadata"].to_dict() == {"notes": text_tokens(f"- notes: {listed}", MODEL)}


@pytest.mark.parametrize("flag", ["true", "True  # by hand", '"true"'])
def test_manual_skills_are_not_listed_so_not_charged(tmp_path, flag):
    fields = {"description": "word " * 150, "argument-hint": "[a] [b]", "disable-model-invocation": flag}
    for number in range(18):
        write(tmp_path / f"s{number}", name=f"s{number}", **fields)
    write(tmp_path / "notes", **{"disable-model-invocation": "false"})
    skills = read_skills(tmp_path)
    assert levels(skills, MODEL)["metadata"].sum() == text_tokens("- notes: Takes notes.", MODEL)
    assert problems(skills, "claude-haiku-4-5") == []


def test_a_path_with_no_skills_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"no SKILL\.md"):
        read_skills(tmp_path)
    with pytest.raises(ValueError, match="does not exist"):
        read_skills(tmp_path / "missing")


def test_nested_and_linked_skills_are_found_once(tmp_path):
    write(tmp_path / "library/plugins/cache/market/plugin/1.0/skills/a", name="a")
    (tmp_path / "library/b").symlink_to(write(tmp_path / "elsewhere", name="b"))
    (tmp_path / "library/loop").symlink_to(tmp_path / "library")
    assert [skill.name for skill in read_skills(tmp_path / "library")] == ["b", "a"]


def test_the_current_folder_is_reported_by_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "notes", name=""))
    assert [skill.name for skill in read_skills(".")] == ["notes"]


def test_installed_packages_do_not_count_towards_the_limit_on_files(tmp_path, monkeypatch):
    monkeypatch.setattr("ctxlab.agent.skills.MAX_FILES", 3)
    packages = write(tmp_path) / "node_modules"
    for number in range(4):
        (packages / f"p{number}").mkdir(parents=True)
    assert problems(read_skills(tmp_path), MODEL) == []
    packages.rename(tmp_path / "assets")
    assert "over 3 files" in read_skills(tmp_path)[0].error


def test_a_linked_skill_lists_its_scripts_with_or_without_a_suffix(tmp_path):
    (tmp_path / "link").symlink_to(write(tmp_path / "real"))
    for name, text in {"deploy": "#!/bin/sh", "LICENSE": "MIT", "RUN.PY": "pass"}.items():
        (tmp_path / "real" / name).write_text(text)
    (skill,) = read_skills(tmp_path / "link")
    assert {script.relative_to(skill.folder).name for script in skill.scripts} == {"deploy", "RUN.PY"}


def test_three_levels_are_counted_and_nothing_is_run_or_followed(tmp_path):
    trace = tmp_path / "ran"
    folder = write(
        tmp_path / "s", hook=f"!!python/object/apply:os.mkdir ['{trace}']", body=f"!`touch {trace}`"
    )
    (folder / "run.sh").write_text(f"#!/bin/sh\ntouch {trace}\n")
    (folder / "run.sh").chmod(0o700)
    (folder / "guide.md").write_text("Keep it short.")
    (folder / "logo.png").write_bytes(b"\x89PNG\0" * 99)
    (tmp_path / "private.txt").write_text("not part of the Skill")
    (folder / "link.md").symlink_to(tmp_path / "private.txt")
    (folder / "up").symlink_to(tmp_path)
    assert levels(read_skills(folder), MODEL).loc["notes"].to_dict() == {
        "metadata": text_tokens("- notes: Takes notes.", MODEL),
        "body": text_tokens(f"!`touch {trace}`", MODEL),
        "resources": text_tokens("Keep it short.", MODEL),
        "scripts": 1,
    }
    assert not trace.exists()


def test_only_the_descriptions_differ_between_styles():
    trials = trigger_trials(MODEL, description_styles())
    assert len(trials) == 360
    assert len({trial.request["system"] for trial in trials}) == 3
    assert len({repr(trial.request | {"system": ""}) for trial in trials}) == 120
    assert len({tuple(descriptions) for descriptions in description_styles().values()}) == 1


@pytest.mark.parametrize("odd", ["SKILL.md", "odd/SKILL.md"])
def test_a_stray_file_or_a_bad_escape_hides_no_skill(tmp_path, odd):
    for name, description in {"a/SKILL.md": "A", "b/SKILL.md": "B", odd: r'"C:\Uffffffff"'}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"---\ndescription: {description}\n---\nBody")
    assert sorted(skill.description for skill in read_skills(tmp_path)) == [r'"C:\Uffffffff"', "A", "B"]
