"""Invented material for the lessons on the budget and on caching. A model wrote the words; none is real."""

import base64
import io
import json
import random
from itertools import product

from PIL import Image

from ctxlab.accounting.content import THINKING, Json
from ctxlab.agent.catalogue import load_catalogue

_RUNBOOK = """You are the on-call assistant for an online shop. Find the cause of an incident before you
propose a fix. Quote the log line or the commit that supports each claim, and say when you are guessing.
Never merge, deploy or silence an alert without a person's approval. Keep customer data out of chat.
"""
_SERVICE_NOTE = """
The {0} service is owned by team-{0}. It deploys from the main branch of shop/{0}, first to a canary and
ten minutes later to everyone. Page its owner if over 2% of requests fail for five minutes.
Roll back before you debug.
"""
_SERVICES = ("checkout", "payments", "cart", "search", "accounts", "shipping", "stock", "mail")
_STEPS = [
    ("grafana_query_logs", {"expr": '{service="checkout"} |= "error"'}, "I'll start with the errors."),
    ("grafana_query_logs", {"expr": '{service="payments"}'}, "The timeouts all point at payments."),
    ("grafana_query_logs", {"expr": '{service="payments"} |= "pool"'}, "Its connection pool looks full."),
    ("grafana_query_logs", {"expr": '{service="payments", track="canary"}'}, "Did the canary show it first?"),
]
_THOUGHT = (
    "A slow dependency and a bad deploy would both look like this. If it is the deploy, the canary failed "
    "ten minutes before the rest; if it is the dependency, every instance began together. "
    "The timestamps can tell. "
)
TEXTS = {
    "English": "The window holds everything that the model can see when it writes its answer. "
    "What is not in the window does not exist for the model, "
    "and whatever is in it has to be paid for on every single request.",
    "German": "Das Fenster enthält alles, was das Modell beim Schreiben seiner Antwort sehen kann. "
    "Was nicht im Fenster steht, existiert für das Modell nicht, "
    "und was darin steht, wird bei jeder Anfrage bezahlt.",
    "Japanese": "ウィンドウには、モデルが回答を書くときに見られるものがすべて入っています。"
    "ウィンドウにないものはモデルにとって存在せず、中にあるものには毎回料金がかかります。",
    "Python": "def retry(call, attempts=3):\n    for attempt in range(attempts):\n        try:\n            "
    "return call()\n        except TimeoutError:\n            time.sleep(2**attempt)\n"
    "    raise GaveUp(attempts)",
    "JSON": json.dumps([{"order_id": 48210 + n, "status": "refunded", "total": 19.5 * n} for n in range(4)]),
}


def log(lines: int, seed: int = 0) -> str:
    draw = random.Random(seed)
    return "\n".join(
        f"14:{n // 60:02}:{n % 60:02} {draw.choice(['INFO', 'WARN', 'ERROR'])} "
        f"request={draw.getrandbits(32):08x} upstream=payments "
        f"pool={draw.randint(40, 50)}/50 waited {draw.randint(5, 3_000)} ms"
        for n in range(lines)
    )


TEXTS["Logs"] = log(10)


def screenshot(width: int = 1920, height: int = 1080) -> Json:
    """A blank image. Only its size affects the count."""
    data = io.BytesIO()
    Image.new("1", (width, height), 1).save(data, "png")
    encoded = base64.b64encode(data.getvalue()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}


def incident_request(model: str) -> Json:
    """An on-call agent with three servers' tools, four steps into an incident."""
    opening = [screenshot(), {"type": "text", "text": "Checkout has been failing since 14:00. Find out why."}]
    messages: list[Json] = [{"role": "user", "content": opening}]
    for step, (name, arguments, remark) in enumerate(_STEPS):
        reply = [
            {"type": "thinking", "thinking": _THOUGHT * 5, "signature": "invented"},
            {"type": "text", "text": remark},
            {"type": "tool_use", "id": f"toolu_{step}", "name": name, "input": arguments},
        ]
        result = {"type": "tool_result", "tool_use_id": f"toolu_{step}", "content": log(120, step)}
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": [result]}]
    servers = load_catalogue()
    return {
        "model": model,
        "max_tokens": 8_000,
        "tools": [tool for name in ("github", "grafana", "sentry") for tool in servers[name]],
        "system": _RUNBOOK + "".join(map(_SERVICE_NOTE.format, _SERVICES)),
        "messages": messages,
    }


def without_thinking(request: Json) -> Json:
    """Claude takes back only thinking that it signed itself."""
    messages = [
        message | {"content": [block for block in message["content"] if block["type"] not in THINKING]}
        for message in request["messages"]
    ]
    return request | {"messages": messages}


def handbook() -> str:
    """A shop's returns policy, long enough to be cached on every model."""
    goods = "books shoes phones furniture toys bicycles lamps coats tools watches"
    regions = "France Japan Brazil Canada Kenya Norway India Mexico"
    return "You answer customers' questions from this handbook, in one sentence.\n" + "\n".join(
        f"Customers in {region} may return {item} within {14 + 7 * (n % 5)} days of delivery. "
        "We refund the full price to the original payment method once the warehouse has checked the parcel, "
        f"which takes up to {2 + n % 4} working days. "
        f"Postage is {'free' if n % 3 else 'paid by the customer'}."
        for n, (region, item) in enumerate(product(regions.split(), goods.split()))
    )
