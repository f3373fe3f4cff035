"""A change to the requests of a design would strand the hours already spent on recording it."""

import json

import ctxlab
from ctxlab.course.rot.costs import remedy_trials
from ctxlab.experiments import rot
from ctxlab.paths import SHIPPED_RECORDINGS
from ctxlab.sources.recordings import Recordings


def test_every_recorded_call_of_the_ladder_is_one_of_its_trials_asked_once():
    wanted = {json.dumps(trial.request, sort_keys=True) for trial in rot.ladder("smollm3-3b")}
    calls = Recordings(SHIPPED_RECORDINGS / "smollm3-3b" / "rot").calls()
    recorded = [json.dumps(call.request, sort_keys=True) for call in calls]
    assert recorded and len(set(recorded)) == len(recorded) and set(recorded) <= wanted


def test_the_shipped_recordings_stay_under_ten_megabytes():
    assert sum(file.stat().st_size for file in SHIPPED_RECORDINGS.rglob("*.jsonl")) < 10_000_000


def test_the_remedy_is_recorded_whole():
    searched = [trial for trial in remedy_trials("smollm3-3b", 6_400, 8) if trial.group is None]
    rows = ctxlab.sweep(ctxlab.connect(), searched)
    assert len(rows) == 480 and "error" not in set(rows["outcome"])
