"""Record an experiment of docs/methods.md from a local server. Run it again to go on where it stopped."""

import argparse
from collections.abc import Callable

import anthropic

import ctxlab
from ctxlab.course import support_desk
from ctxlab.experiments import delegation, recall, rot, tool_choice, triggers, verifiers
from ctxlab.experiments.sweep import sweep
from ctxlab.paths import SHIPPED_RECORDINGS

MODEL = "smollm3-3b"


def remedy(client: anthropic.Anthropic) -> None:
    longest = rot.ladder(MODEL, rot.LADDER_LENGTHS[-1:])
    related = [trial for trial in longest if trial.labels["filler"] == "related"]
    sweep(client, [*rot.searched(related, 2), *rot.searched(related, 1)])


EXPERIMENTS: dict[str, Callable[[anthropic.Anthropic], object]] = {
    "support": lambda client: ctxlab.probe(
        client, support_desk.support_log(), support_desk.POLICIES, model=MODEL
    ),
    "rot": lambda client: sweep(client, rot.ladder(MODEL)),
    "remedy": remedy,
    "tools": lambda client: ctxlab.evaluate(
        client, tool_choice.cases([5, 10, 30, 60], 5), tool_choice.arms(MODEL), tool_choice.score
    ),
    "recall": lambda client: recall.recall(client, MODEL, recall.experiment_policies(recall.SMALL.trigger)),
    "delegation": lambda client: delegation.handoffs(client, MODEL, delegation.cases(40)),
    "verifiers": lambda client: verifiers.generate_and_verify(
        client, MODEL, verifiers.orders(60), verifiers.LENSES
    ),
    "skills": lambda client: ctxlab.evaluate(
        client, triggers.cases(), triggers.arms(MODEL, triggers.description_styles()), triggers.score
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--base-url", default="http://127.0.0.1:8080")
    arguments = parser.parse_args()
    local = {"budget_usd": 0, "base_url": arguments.base_url, "api_key": "none"}
    for name in arguments.experiments:
        client = ctxlab.connect("live", recordings=SHIPPED_RECORDINGS / MODEL / name, **local)
        # On a slow processor, reading the longest document takes far more than the usual time-out.
        EXPERIMENTS[name](client.with_options(timeout=4 * 3_600))
