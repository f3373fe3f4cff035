import pytest
from support_logs import api_log

from ctxlab.audit import values
from ctxlab.audit.read import opened, read_threads
from ctxlab.audit.values import Finder, spelling, values_in, values_in_input

WHOLE = (
    "ORD-48213 pay_7k2m9x TRK88213907 mara.holt@example.com 129.99 2026-11-03 1,299.00 03/11/2026 A12B 4821 "
    "555-123-4567 read_bill maxRetries v1.25.3 invoice_4821.pdf 3f2504e0-4f89-11d3-9a0c-0305e82c3301"
)


@pytest.mark.parametrize("value", WHOLE.split())
@pytest.mark.parametrize("text", ["{}", "It is {}.", '{{"a":"{}"}}', "(${}),", "注文{}です", "line\\n{}\\n"])
def test_a_value_is_found_whole_and_as_written(value, text):
    assert values_in(text.format(value)) == {value}


def test_values_that_start_alike_are_told_apart():
    finder = Finder(["ord-48213", "ord-48290", "ord-7", "main.py", "129.5"])
    assert finder.found_in("ORD-48290, ORD-482130, my-main.py, 129.55") == {"ord-48290"}


def test_what_a_model_can_guess_is_no_value():
    assert not values_in("A well-known 30-day refund of 5 or 9.5 items in utf-8, os.path, 500ms, limit 2000")


def test_a_path_gives_its_file_name_and_a_time_its_date():
    assert values_in("/srv/app/main.py at 2026-11-03T10:30") == {"main.py", "2026-11-03"}


def test_a_key_is_no_value():
    given = {"order_id": "ORD-48213", "lines": [{"unit_price": 129.99, "gift_wrap": True, "a": None}]}
    assert values_in_input(given) == {"ORD-48213", "129.99"}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("1299.5", "Total: $1,299.50"),
        ("45.00", '{"total": 45}'),
        ("48213", "ORD-48213"),
        ("ORD-48213", "refund-ord-48213-b"),
        ("129.99", "x" * 150 + ",12,129.99," + "y" * 150),
        ("read_bill", "read_bill.py"),
        ("INV-48213", "INV-48213.PDF"),
        ("INV-48213", "scan-INV-48213.pdf"),
        ("55008", "paid 55,008"),
        ("2026-11-03", "at 2026-11-03T10:30"),
        ("main.py", "main.go, domain.py and src/Main.py."),
    ],
)
def test_a_value_is_there_however_it_is_written(value, text):
    assert Finder([spelling(value), "ord-4821", "1299"]).found_in(text) == {spelling(value)}


def test_no_value_is_cut_where_a_long_text_is(monkeypatch):
    text, finder = (
        ",".join(WHOLE.split()),
        Finder([*map(spelling, WHOLE.split()), "299", "8213", "holt@example.com"]),
    )
    whole = finder.found_in(text)
    for size in range(1, 60):
        monkeypatch.setattr(values, "PIECE", size)
        assert finder.found_in(text) == whole
    assert len(whole) > 12


@pytest.mark.parametrize("place", [0, 0.3, 0.8, 1])
def test_a_values_depth_in_a_result_does_not_depend_on_the_pieces(monkeypatch, place):
    monkeypatch.setattr(values, "PIECE", 100)
    with opened(api_log(3, {3: 1}, place=place)) as bill:
        [use] = read_threads(bill)[0].requests[2].calls[0].uses
    assert use.depth == pytest.approx(2 * min(place, 1 - place), abs=0.01)
