"""Read a folder of Skills, check the documented limits and count the three levels. Nothing is run."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import yaml

from ctxlab.accounting import models
from ctxlab.accounting.tokens import sampled_tokens
from ctxlab.agent.loop import Tool, text_tool
from ctxlab.paths import DATA

EXAMPLES = DATA / "skills" / "library"

# Our own limits, far above those of any working Skill.
MAX_SKILL_BYTES = 1_000_000
MAX_FRONT_MATTER = 50_000
MAX_FILES = 10_000
SAMPLE_CHARACTERS = 50_000
LISTED_CHARACTERS = 1_536  # Claude Code cuts a Skill's entry in the listing here.

FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
ENTRY = re.compile(r"^([\w-]+)[ \t]*:(.*(?:\n(?:[ \t].*)?$)*)", re.MULTILINE)  # A key and its indented lines.
FIELDS = ("name", "description", "when_to_use", "disable-model-invocation")
XML_TAG = re.compile(r"</?[A-Za-z][^<>]*>")
SCRIPT_SUFFIXES = {".py", ".sh", ".bash", ".js", ".mjs", ".ts", ".rb", ".ps1", ".bat", ".cmd"}
NOT_SEARCHED = {".git", ".venv", "node_modules", "__pycache__"}


@dataclass(frozen=True)
class Skill:
    folder: Path
    name: str = ""  # The folder's name, unless the front matter gives another.
    description: str = ""
    when_to_use: str = ""  # Claude Code appends this to the description.
    body: str = ""
    files: tuple[Path, ...] = ()
    error: str = ""  # Why SKILL.md could not be read; the other fields are then empty.
    manual: bool = False  # Only the user can start it, so it is not listed.

    @property
    def scripts(self) -> list[Path]:
        return [
            file for file in self.files if file.suffix.lower() in SCRIPT_SUFFIXES or _head(file, 2) == b"#!"
        ]


def read_skills(path: str | Path) -> list[Skill]:
    """Every Skill at or under `path`. A broken one has its `error` set, so that it hides no other."""
    path = Path(path).expanduser().absolute()  # So that "." has a name.
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    skills = [_skill_or_error(path)] if path.is_file() else list(_skills_under(path))
    if not skills:
        raise ValueError(f"There is no SKILL.md in or under {path}.")
    return skills


def _skills_under(top: Path) -> Iterator[Skill]:
    """Links to folders are followed, once each, because Skills are often installed as links."""
    waiting, seen = [top], set()
    while waiting:
        folder = waiting.pop()
        try:
            if (real := folder.resolve()) in seen:
                continue
            seen.add(real)
            entries = sorted(folder.iterdir())
            own = [entry for entry in entries if entry.name.lower() == "skill.md"]
            # A link that leads nowhere was probably a Skill, so it is tried and reported.
            inner = [entry for entry in entries if entry.is_dir() or not entry.exists()]
        except (OSError, RuntimeError) as error:
            yield Skill(folder, error=f"{folder}: {error}")
            continue
        if len(seen) > MAX_FILES:
            raise ValueError(
                f"Searched {MAX_FILES:,} folders, as far as {folder}; name the Skills folder itself."
            )
        if own:
            yield _skill_or_error(own[0])
        # A SKILL.md at the top of a library must not hide the Skills beside it.
        if not own or (folder == top and any(top.glob("*/SKILL.md"))):
            waiting += [entry for entry in reversed(inner) if entry.name not in NOT_SEARCHED]


def _skill_or_error(file: Path) -> Skill:
    try:
        return _read_skill(file)
    except (ValueError, OSError, RecursionError) as error:
        return Skill(file.parent, error=f"{file}: {error}")


def _read_skill(file: Path) -> Skill:
    if not file.is_file() or file.stat().st_size > MAX_SKILL_BYTES:
        raise ValueError(f"it is not a file of at most {MAX_SKILL_BYTES:,} bytes")
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text")
    parts = FRONT_MATTER.match(text)
    if not parts and text.lstrip().startswith("---"):
        raise ValueError("its front matter has no closing line of ---")
    front_matter, body = parts.groups() if parts else ("", text)
    name, description, when_to_use, manual = _fields(front_matter)
    return Skill(
        file.parent,
        name or file.parent.name,
        description,
        when_to_use,
        body.strip(),
        _bundled_files(file),
        manual=manual.lower() in ("true", "yes", "on", "1"),
    )


def _fields(front_matter: str) -> list[str]:
    """The text of each of FIELDS. Like Claude Code, take a value that is not YAML as it is written."""
    if len(front_matter) > MAX_FRONT_MATTER:
        raise ValueError(f"its front matter is over {MAX_FRONT_MATTER:,} characters")
    fields: dict[str, str] = {}
    for key, value in ENTRY.findall(front_matter):
        if key in FIELDS:
            fields |= {key: " ".join(value.split())} | _yaml_texts(f"{key}:{value}")
    fields |= _yaml_texts(front_matter)
    return [fields.get(key, "").strip() for key in FIELDS]


def _yaml_texts(source: str) -> dict[str, str]:
    with suppress(yaml.YAMLError, ValueError, OverflowError):  # The last two are from a bad \U escape.
        # BaseLoader builds no objects, and leaves `name: 2024` as text.
        if isinstance(fields := yaml.load(source, yaml.BaseLoader), dict):
            return {key: value for key, value in fields.items() if isinstance(value, str)}
    return {}


def _bundled_files(skill_file: Path) -> tuple[Path, ...]:
    """Links inside a Skill are not followed: a stranger's could point at any file of yours."""
    paths: list[Path] = []
    for folder, folders, names in skill_file.parent.walk():
        folders[:] = set(folders) - NOT_SEARCHED
        paths += [folder / name for name in folders + names]
        if len(paths) > MAX_FILES:
            raise ValueError(f"its folder holds over {MAX_FILES:,} files")
    return tuple(
        path for path in sorted(paths) if path != skill_file and path.is_file() and not path.is_symlink()
    )


def _head(file: Path, size: int) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(size)
    except OSError as error:
        warnings.warn(f"Left out of every total: {error}", stacklevel=1)
        return b""


def listing(entries: Iterable[tuple[str, str]]) -> str:
    """Level 1 as a model sees it: a line for each name and description."""
    return "\n".join(f"- {name}: {description}" for name, description in entries)


def offered(path: str | Path) -> list[Skill]:
    """The Skills under `path` that a model may load: no manual ones, and a warning for broken ones."""
    skills = read_skills(path)
    for skill in skills:
        if skill.error:
            warnings.warn(f"Left out: {skill.error}", stacklevel=2)
    kept = [skill for skill in skills if not skill.error and not skill.manual]
    if not kept:
        raise ValueError(f"No Skill under {path} is offered to the model: each is manual or cannot be read.")
    if twice := [name for name, count in Counter(skill.name for skill in kept).items() if count > 1]:
        raise ValueError(
            f"Two Skills under {path} are named {twice[0]!r}, so a model cannot tell them apart."
        )
    return kept


def descriptions(path: str | Path) -> dict[str, str]:
    """What the listing says of each `offered` Skill, by name."""
    return dict(map(_listed, offered(path)))


def skill_tool(skills: Sequence[Skill]) -> Tool:
    """Level 2: a tool that takes a Skill's name and returns its body."""
    bodies = {skill.name: skill.body for skill in skills}

    def body(name: str) -> str:
        return bodies.get(name, f"There is no skill called {name}.")

    return text_tool("load_skill", "Read a listed skill's instructions.", body, name="The skill's name")


def _listed(skill: Skill) -> tuple[str, str]:
    description = skill.description or skill.body.partition("\n")[0]
    return skill.name, f"{description} {skill.when_to_use}".strip()[:LISTED_CHARACTERS]


def _tokens(text: str, model: str) -> int:
    return sampled_tokens(text, model, SAMPLE_CHARACTERS)


def _file_tokens(file: Path, model: str) -> int:
    sample = _head(file, SAMPLE_CHARACTERS)
    if not sample or b"\0" in sample:  # Images, fonts and archives are not read as text.
        return 0
    return round(_tokens(sample.decode(errors="replace"), model) * file.stat().st_size / len(sample))


def levels(skills: Sequence[Skill], model: str) -> pd.DataFrame:
    """Tokens at each level, a row a Skill. Scripts are only numbered: they cost what they print."""
    for skill in skills:
        if skill.error:
            warnings.warn(f"Left out of every total: {skill.error}", stacklevel=2)
    rows = [
        (
            skill.name,
            0 if skill.manual else _tokens(listing([_listed(skill)]), model),
            _tokens(skill.body, model),
            sum(_file_tokens(file, model) for file in set(skill.files) - set(skill.scripts)),
            len(skill.scripts),
        )
        for skill in skills
        if not skill.error
    ]
    columns = ["skill", "metadata", "body", "resources", "scripts"]
    return pd.DataFrame(rows, columns=columns).set_index("skill")


def problems(skills: Sequence[Skill], model: str) -> list[str]:
    """Each documented limit that a Skill, or the library as a whole, goes past."""
    found = [skill.error for skill in skills if skill.error]
    readable = [skill for skill in skills if not skill.error]
    for skill in readable:
        found += [f"{skill.folder.name}: {problem}" for problem in _skill_problems(skill, model)]
    names = Counter(skill.name for skill in readable)
    found += [f"{count} Skills are named {name!r}" for name, count in names.items() if count > 1]
    offered = [skill for skill in readable if not skill.manual]
    if len(offered) > 20:
        found.append(f"the library offers {len(offered)} Skills; one API request takes 20")
    listed, budget = _tokens(listing(map(_listed, offered)), model), models.model(model).window // 100
    if listed > budget:
        found.append(f"the listing is {listed:,} tokens; past {budget:,} Claude Code drops descriptions")
    return found


def _skill_problems(skill: Skill, model: str) -> list[str]:
    name, description = skill.name, skill.description
    size = sum(file.stat().st_size for file in skill.files) + len(skill.body)
    broken = {
        "name is over 64 characters": len(name) > 64,
        "name may hold only lowercase letters, digits and hyphens": re.search("[^a-z0-9-]", name),
        "name holds the reserved word 'anthropic' or 'claude'": re.search("anthropic|claude", name.lower()),
        "description is missing, so Claude Code lists the first line of the body": not description,
        "description is over 1,024 characters": len(description) > 1_024,
        "description holds an XML tag": XML_TAG.search(description),
        "description and when_to_use are over the 1,536 characters that Claude Code lists": (
            len(f"{description} {skill.when_to_use}".strip()) > LISTED_CHARACTERS
        ),
        "body is not under the advised 5,000 tokens": _tokens(skill.body, model) >= 5_000,
        "files are over the 30 MB of an upload": size > 30_000_000,
    }
    return [problem for problem, present in broken.items() if present]
