"""`ctxlab audit`."""

import argparse
import os
import sys
from datetime import date
from pathlib import Path

import msgspec

from ctxlab.accounting.content import Json
from ctxlab.audit.read import read_bill
from ctxlab.audit.report import bill_report, full_report

MOST_WORKERS = 4  # Each takes about 25 MB.


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    report = _report(options)
    if options.html:
        from ctxlab.audit.page import write_page

        write_page(report, options.html.expanduser())
        print(f"Wrote {options.html}", file=sys.stderr)
    if options.json:
        if report["skipped"]:
            print('ctxlab audit: not everything could be read; see "skipped".', file=sys.stderr)
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        from ctxlab.audit.text import as_text

        print(as_text(report))
    return 0


def _report(options: argparse.Namespace) -> Json:
    if options.totals and (options.tried or options.split or options.thread or options.turn or options.text):
        raise ValueError(
            "--totals only adds up. Leave it out to use --try, --split, --thread, --turn or --text."
        )
    tried = None
    if options.tried:
        from ctxlab.audit.levers import change_of

        tried = change_of(options.tried)
    workers = min(os.cpu_count() or 1, MOST_WORKERS)
    bill = read_bill(*options.paths, workers=workers)
    if options.session:
        bill = bill.of_session(options.session)
    if options.since or options.until:
        bill = bill.between(options.since, options.until)
    if options.totals:
        return bill_report(bill)
    return full_report(
        bill,
        thread=options.thread,
        turn=options.turn,
        text=options.text,
        split=options.split,
        tried=tried,
        workers=workers,
    )


def _day(written: str) -> date:
    try:
        return date.fromisoformat(written)
    except ValueError:
        raise argparse.ArgumentTypeError(f"write a date as 2026-05-31, not {written!r}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ctxlab audit",
        description="Add up the bill in an agent's logs, name its causes, and price the same work under "
        "other settings. It reads Claude Code logs and stream-json, JSON lines of requests and responses, "
        "OpenTelemetry exports and ctxlab recordings, plain or gzipped. The files are only read.",
    )
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a log, or a folder to search for logs")
    add("--json", action="store_true", help="print everything as JSON")
    add("--html", type=Path, metavar="FILE", help="also write a self-contained page with figures")
    add("--totals", action="store_true", help="only add up, which is much quicker")
    add("--since", type=_day, metavar="DATE", help="from this day, in UTC")
    add("--until", type=_day, metavar="DATE", help="up to and including this day")
    add(
        "--split",
        type=_day,
        metavar="DATE",
        help="compare the days before this with the rest (default: halves)",
    )
    add(
        "--try",
        dest="tried",
        action="append",
        metavar="NAME=VALUE",
        help="price your own setting, such as compact=150k, truncate=80k or ttl=1h; repeat to combine",
    )
    add("--session", metavar="ID", help="only this session, in detail; the start of its id is enough")
    add("--thread", metavar="NAME", help="explain and replay only this thread")
    add("--turn", type=int, metavar="N", help="list the context of this request (default: the largest)")
    add("--text", action="store_true", help="quote the start of messages, and the words that broke the cache")
    return parser
