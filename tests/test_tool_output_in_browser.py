import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.system


def by_hand(steps, log, every=10, prompt=20_000, reply=500, input_price=2, output_price=10):
    """With no cache, each request pays for the prompt and for every reply and log before it."""
    sent = sum(prompt + done * reply + done // every * log for done in range(steps))
    return f"${(sent * input_price + steps * reply * output_price) / 1e6:,.2f}"


def test_typed_values_give_the_bill_worked_out_by_hand(reader):
    reader.run("06")
    expect(reader.set(steps=25, log_tokens=8000)).to_contain_text(f"costs {by_hand(25, 8_000)}")
    expect(reader.set(steps=160, log_tokens=500)).to_contain_text("costs $21.12")

    result = reader.set(
        model="claude-opus-5-6",
        steps=37,
        log_tokens="12,345",
        steps_between_logs=7,
        prompt_tokens="9k",
        reply_tokens=321,
        filtered_tokens=800,
    )
    raw, filtered = (by_hand(37, log, 7, 9_000, 321, 4, 20) for log in (12_345, 800))
    expect(result).to_contain_text(f"costs {raw} on claude-opus-5-6")
    expect(result).to_contain_text(f"brings that to {filtered}")
    expect(result).to_contain_text("import shorten")

    expect(reader.set(steps="many")).to_contain_text("Steps must be a whole number")
