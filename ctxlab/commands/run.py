"""`ctxlab run`: execute lessons with papermill, and fail if anything in them does."""

import argparse
import ast
import logging
import os
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from ctxlab.commands.notebooks import KERNEL, find, own_kernel, shipped
from ctxlab.commands.page import page, uncoloured
from ctxlab.commands.stills import freeze_widgets

OFFLINE_TIMEOUT = 600
LIVE_TIMEOUT = 90_000  # A batch may take 24 hours.
MOST_KERNELS = 4  # Each takes a few hundred megabytes.
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_OUR_PAGE = "<!-- Written by ctxlab run. -->\n"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ctxlab run", description="Run lessons and write the executed notebooks and their HTML."
    )
    parser.add_argument("lessons", nargs="*", metavar="LESSON", help="a name, number or path; default: all")
    parser.add_argument(
        "-p", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="set a lesson parameter"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("ctxlab-out"), metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument(
        "--timeout",
        type=int,
        metavar="SECONDS",
        help=f"for one cell; default {OFFLINE_TIMEOUT}, 25 hours if live",
    )
    arguments = parser.parse_intermixed_args(argv)
    if arguments.timeout is not None and arguments.timeout < 1:
        parser.error("--timeout must be at least 1")

    lessons = list(dict.fromkeys(map(find, arguments.lessons))) or shipped()
    given, folder = dict(arguments.p), arguments.out.expanduser()
    parameters, targets = assign(lessons, given), _targets(lessons, folder)
    live = given.get("source") == "live"
    timeout = arguments.timeout or (LIVE_TIMEOUT if live else OFFLINE_TIMEOUT)
    pages = {path.stem for path in (*lessons, *folder.glob("*.html"))}

    def run(lesson: Path) -> tuple[str, str]:
        started, html = time.monotonic(), targets[lesson].with_suffix(".html")
        problem = execute(lesson, targets[lesson], parameters[lesson], timeout, pages)
        verdict, seconds = "FAILED" if problem else "ok", time.monotonic() - started
        return f"{verdict:6} {lesson.stem}  {seconds:.1f} s  {html if html.exists() else ''}", problem

    # A live lesson prints its plan as it goes, and a user's notebook may need the one before it.
    side_by_side = not live and len(lessons) > 1 and set(lessons) <= set(shipped())
    failed = False
    with own_kernel(), ThreadPool(min(os.cpu_count() or 1, MOST_KERNELS)) as pool:
        for report, problem in pool.imap(run, lessons) if side_by_side else map(run, lessons):
            print(report, flush=True)
            if problem:
                print(problem, file=sys.stderr)
                failed = True
    return int(failed)


def defaults_of(lesson: Path) -> dict[str, ast.expr | None]:
    """The names that the cell tagged `parameters` assigns."""
    return {name: default for name, default, _ in _parameters(lesson)}


def _parameters(lesson: Path) -> Iterator[tuple[str, ast.expr | None, bool]]:
    """Each name, its default, and whether it is annotated as text."""
    for cell in _read(lesson).cells:
        if "parameters" in cell.metadata.get("tags", []):
            try:
                statements = ast.parse(cell.source).body
            except SyntaxError as error:
                raise ValueError(f"{lesson}: the parameters cell is not plain Python: {error}") from None
            for statement in statements:
                match statement:
                    case ast.Assign([ast.Name(name)], value):
                        yield name, value, name == "recordings"  # A folder may be called 2027.
                    case ast.AnnAssign(ast.Name(name), kind, value):
                        yield name, value, ast.unparse(kind) in ("str", "str | None")


def assign(lessons: list[Path], given: dict[str, str]) -> dict[Path, dict[str, Any]]:
    """Each lesson's share of the parameters. One that no lesson takes is an error, not just a warning."""
    defaults = {lesson: {each[0]: each[1:] for each in _parameters(lesson)} for lesson in lessons}
    known = {name for names in defaults.values() for name in names}
    if unknown := sorted(given.keys() - known):
        raise ValueError(
            f"unknown parameter {', '.join(unknown)}. Known: {', '.join(sorted(known)) or 'none'}."
        )
    assigned = {
        lesson: {name: _value(name, text, *names[name]) for name, text in given.items() if name in names}
        for lesson, names in defaults.items()
    }
    spenders = [values for values in assigned.values() if isinstance(values.get("budget_usd"), int | float)]
    if len(spenders) > 1:
        # The budget is for the command. Handing all of it to each lesson would multiply it.
        for values in spenders:
            values["budget_usd"] /= len(spenders)
        print(f"Each of {len(spenders)} lessons may spend ${spenders[0]['budget_usd']:.2f}.")
    return assigned


def _value(name: str, text: str, default: ast.expr | None, is_text: bool) -> Any:
    """Read `text` as the kind of value that the default is, so that "false" is never a truthy string."""
    if isinstance(default, ast.List | ast.Tuple):
        value = _literal(text)
        if isinstance(value, str):
            return [_literal(item.strip()) for item in value.split(",")]
        return value if value is None or isinstance(value, list) else [value]
    kind = type(default.value) if isinstance(default, ast.Constant) else type(None)
    value = _literal(text)
    if kind is str or (is_text and value is not None):
        return text
    if kind is bool and not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {text!r}.")
    is_number = kind in (int, float) or (name == "budget_usd" and value is not None)
    if is_number and type(value) not in (int, float):
        raise ValueError(f"{name} must be a number, not {text!r}.")
    return value


def _literal(text: str) -> Any:
    try:
        value = _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text
    return list(value) if isinstance(value, tuple) else value


def _targets(lessons: list[Path], folder: Path) -> dict[Path, Path]:
    targets = {lesson: folder / f"{lesson.stem}.ipynb" for lesson in lessons}
    if len(set(targets.values())) < len(targets):
        raise ValueError("two of these notebooks have the same name; run them with different --out folders.")
    for lesson, target in targets.items():
        if target.exists() and (target.samefile(lesson) or not _is_unedited_output(target)):
            raise ValueError(f"{target} holds work that a run would overwrite; choose another --out folder.")
        html = target.with_suffix(".html")
        if html.exists() and not target.exists() and not html.read_bytes().endswith(_OUR_PAGE.encode()):
            raise ValueError(f"{html} holds work that a run would overwrite; choose another --out folder.")
    folder.mkdir(parents=True, exist_ok=True)
    return targets


def _is_unedited_output(path: Path) -> bool:
    notebook = _read(path)
    return bool(notebook.metadata.get("ctxlab_sources") == _fingerprint(notebook))


def _fingerprint(notebook: Any) -> int:
    return zlib.crc32(repr([cell.source for cell in notebook.cells]).encode())


def execute(lesson: Path, target: Path, parameters: dict[str, Any], timeout: int, pages: set[str]) -> str:
    """Run one notebook into `target` and an HTML page beside it. Returns what went wrong, or nothing."""
    import nbformat

    html = target.with_suffix(".html")
    # An earlier run's results must not pass for this one's.
    target.unlink(missing_ok=True)
    html.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="ctxlab-run-") as folder:
        draft = Path(folder, "executed.ipynb")
        problem = _papermill(_read(lesson), draft, parameters, timeout)
        if draft.exists():
            notebook = _read(draft)
            problem = problem or _quiet_failure(notebook)
            freeze_widgets(notebook)
            notebook.metadata.papermill.update(input_path=None, output_path=None)
            notebook.metadata["ctxlab_sources"] = _fingerprint(notebook)
            nbformat.write(notebook, target)
            html.write_bytes((page(notebook, lesson, pages) + _OUR_PAGE).encode())
    return uncoloured(problem)


def _papermill(notebook: Any, draft: Path, parameters: dict[str, Any], timeout: int) -> str:
    import papermill
    from traitlets.config import Config

    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    live = parameters.get("source") == "live"
    # Over TCP, each kernel would print a warning about eavesdropping. A socket file needs a short path.
    use_files = os.name == "posix" and len(bytes(draft)) < 100
    sockets = {"transport": "ipc", "ip": str(draft.with_name("kernel"))} if use_files else {}
    try:
        papermill.execute_notebook(
            notebook,
            draft,
            parameters,
            kernel_name=KERNEL,
            language="python",
            config=Config(KernelManager=sockets),
            execution_timeout=timeout,
            progress_bar=False,
            request_save_on_cell_execute=False,
            stdout_file=sys.stdout if live else None,  # So that the plan is seen before it is paid for.
            log_output=live,
        )
    except papermill.PapermillExecutionError as error:
        return f"Cell {error.exec_count} raised {error.ename}: {error.evalue}"
    except TimeoutError:
        return f"A cell timed out after {timeout} s; --timeout allows more."
    except Exception as error:  # Such as a dead kernel: the other lessons should still run.
        return f"{type(error).__name__}: {error}"
    return ""


def _quiet_failure(notebook: Any) -> str:
    """An error that papermill lets pass: one inside an `Output` widget, or a `sys.exit` part of the way."""
    saved = notebook.metadata.get("widgets", {}).get("application/vnd.jupyter.widget-state+json", {})
    holders = [*notebook.cells, *(widget["state"] for widget in saved.get("state", {}).values())]
    for holder in holders:
        expected = "raises-exception" in holder.get("metadata", {}).get("tags", [])
        for output in holder.get("outputs", []):
            if output["output_type"] == "error" and not expected:
                return f"{output['ename']}: {output['evalue']}"
    return ""


def _read(path: Path) -> Any:
    import nbformat

    try:
        return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise ValueError(f"{path} is not a notebook: {str(error).splitlines()[0]}") from None
