import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.system


def test_the_red_test_shows_and_typed_values_give_the_sum_by_hand(reader):
    reader.run("11")
    expect(reader.cell("stamped = rehearsed")).to_contain_text("Request 2 missed the cache")
    # Two requests, of 10,000 and 10,500 tokens. The second writes the first 10,000 again.
    result = reader.set(steps=2, prompt_tokens="10k", tokens_a_step=300, tasks_a_day=500)
    expect(result).to_contain_text(f"${500 * 10_000 * (2.5 - 0.1) / 1e6:.2f} more")
