"""A change to the requests of a design would strand the hours already spent on recording it."""

import json

from ctxlab.experiments import rot
from ctxlab.paths import SHIPPED_RECORDINGS
from ctxlab.sources.recordings import Recordings


def test_every_trial_of_the_ladder_is_recorded_and_was_asked_once():
    wanted = {json.dumps(trial.request, sort_keys=True) for trial in rot.ladder("smollm3-3b")}
    calls = Recordings(SHIPPED_RECORDINGS / "smollm3-3b" / "rot").calls()
    recorded = [json.dumps(call.request, sort_keys=True) for call in calls]
    assert len(recorded) == 1_440 and set(recorded) == wanted


def test_the_shipped_recordings_stay_under_ten_megabytes():
    assert sum(file.stat().st_size for file in SHIPPED_RECORDINGS.rglob("*.jsonl")) < 10_000_000
