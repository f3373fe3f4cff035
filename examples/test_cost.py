"""Cost tests for agent.py. Run them with `pytest examples`; they need no key.

To see them fail, make `system_prompt` return f"The time is {datetime.now():%H:%M}. {INSTRUCTIONS}".
"""

import agent

# A rehearsal: no model wrote these. They fix the agent's path, and the simulator prices its requests.
# To use a real model's replies, record the agent once and pass the folder as `replies`.
REPLIES = [
    [{"type": "tool_use", "name": "health", "input": {"service": "checkout"}}],
    [{"type": "tool_use", "name": "read_log", "input": {"service": "checkout"}}],
    [{"type": "tool_use", "name": "health", "input": {"service": "database"}}],
    "Release 4.2.0 uses up the database's connections. Roll it back.",
]


def test_a_diagnosis_stays_within_its_limits(ctxlab_meter):
    meter = ctxlab_meter(replies=REPLIES)
    agent.answer("Why is checkout failing?")
    meter.check(max_usd=0.006, min_hit_rate=0.6, max_context=2_000)


def test_a_diagnosis_costs_what_it_did(ctxlab_meter, ctxlab_baseline):
    meter = ctxlab_meter(replies=REPLIES)
    agent.answer("Why is checkout failing?")
    ctxlab_baseline(meter, tolerance=0.05)
