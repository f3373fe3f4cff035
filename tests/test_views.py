"""Controls, computed prose, tables and the general plot."""

import math
import subprocess
import sys

import pandas as pd
import pytest
from executed import try_the_ends
from IPython.core.interactiveshell import InteractiveShell
from matplotlib.figure import Figure
from traitlets.config import Config

import ctxlab
from ctxlab import views
from ctxlab.views import style

HOSTILE = "<b>$5</b> **or** $6 {x} $\\frac$"


def sweep_rows():
    """Invented rows: 3 of 4 right near 1,000 tokens, and 1 of 4 near 8,000."""
    rows = pd.DataFrame(
        {
            "outcome": ["correct"] * 3 + ["wrong", "correct", "wrong", "wrong", "abstained"],
            "tokens": [990, 1_000, 1_000, 1_010, 7_900, 8_000, 8_000, 8_100],
            "usd": [0.01] * 4 + [0.08] * 4,
        }
    )
    return rows.assign(source="recorded", model="invented", error="", task=HOSTILE)


@pytest.mark.parametrize(
    ("usd", "text"),
    [(1234.5, "$1,234.50"), (-3, "-$3.00"), (0, "$0.00"), (-1e-12, "$0.00"), (0.0042, "$0.0042"),
     (0.00002, "$0.000020"), (None, "unpriced"), (math.nan, "unpriced")],
)  # fmt: skip
def test_dollars(usd, text):
    assert views.dollars(usd) == text


def test_writing_dollars_loads_no_heavy_library():
    script = "import sys, ctxlab.views.text; print({'pandas', 'matplotlib', 'IPython'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(("typed", "value"), [("25", 25), ("8,000", 8_000), (" 1.1k ", 1_100), ("1M", 10**6)])
def test_a_typed_number_reaches_the_function(typed, value):
    panel = views.explore(lambda steps: f"[{steps!r}]", steps=views.number(40, 1, 10**6, slider=[20, 40]))
    panel.controls["steps"].box.value = typed
    assert f"[{value}]" in panel.view.value


@pytest.mark.parametrize("typed", ["", "many", "0", "2.5", "0,5", "1,5", "nan", "1e999999999", "<b>", "2M"])
def test_a_bad_number_replaces_the_result_with_a_sentence(typed):
    panel = views.explore(lambda steps: f"[{steps}]", steps=views.number(40, 1, 10**6, slider=[20, 40]))
    panel.controls["steps"].box.value = typed
    assert "Steps must be a whole number from 1 to 1,000,000" in panel.view.value
    assert "[40]" not in panel.view.value and "<b>" not in panel.view.value


def test_the_slider_follows_the_box_and_types_into_it():
    steps = views.number(40, 1, 500, slider=[20, 40, 160])
    steps.value = 150
    assert (steps.value, steps.slider.value) == (150, 2)
    steps.slider.value = 0
    assert steps.value == 20


def test_a_still_names_its_settings_and_keeps_each_part(monkeypatch):
    shown = []
    monkeypatch.setattr("ctxlab.views.controls.display", lambda panel, **_: shown.append(panel))

    def answer(steps, model):
        return views.say("{n} steps", n=steps), ctxlab.plot(sweep_rows(), y="usd"), views.code({"a": 1})

    views.explore(answer, steps=views.number(2_000, 1, 5_000), model=views.model_menu())._ipython_display_()
    _, settings, sentence, figure, paste = (panel._repr_mimebundle_() for panel in shown)
    assert "steps 2,000, model claude-sonnet-5-6" in settings["text/plain"]
    assert (sentence["text/plain"], paste["text/plain"]) == ("2000 steps", '{\n  "a": 1\n}')
    assert figure["image/png"].startswith("iVBOR")


@pytest.mark.parametrize(
    "broken", [lambda x: f"{1 / x}", lambda x: f"{math.log(x)}", lambda x: f"{x or math.nan}"]
)
def test_a_control_that_fails_at_one_end_fails_the_check(broken):
    with pytest.raises((ZeroDivisionError, AssertionError)):
        try_the_ends(views.explore(broken, x=views.number(1, 0, 2)))


def test_values_stay_text_in_a_sentence_a_table_and_code():
    sentence = views.say("**{name}** costs {usd:$}", name=HOSTILE, usd=2)
    assert sentence.text == f"{HOSTILE} costs $2.00"
    escaped = HOSTILE.replace("<", "&lt;").replace(">", "&gt;")
    assert f"<strong>{escaped}</strong> costs $2.00" in sentence.html
    for shown in (sentence, views.table(pd.DataFrame({HOSTILE: [HOSTILE]}, [HOSTILE])), views.code(HOSTILE)):
        assert escaped in shown.html and "<b>" not in shown.html
        assert "mathjax_ignore" in shown._repr_html_()


def test_a_table_shows_every_row_in_its_formats():
    frame = pd.DataFrame({"tokens": range(1_000, 1_100), "usd": 1.5, "share": 0.386})
    lines = views.table(frame, {"usd": "$", "share": ".0%"}).text.splitlines()
    assert (len(lines), lines[-1].split()) == (101, ["1,099", "$1.50", "39%"])


def test_a_mistake_in_a_cell_is_one_sentence_and_still_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # A shell replaces it.
    shell, shown = InteractiveShell(config=Config(HistoryManager={"enabled": False})), []
    monkeypatch.setattr("IPython.core.getipython.get_ipython", lambda: shell)
    monkeypatch.setattr(shell, "_showtraceback", lambda kind, error, lines: shown.append(lines))
    views.short_errors()
    assert not shell.run_cell("import ctxlab; ctxlab.CapOutput(-1)").success
    assert shown.pop() == ["ValueError: `tokens` must be a number of at least 0, not -1."]
    for own_bug in ("int('two')", "[][0]", "open('no such file')", "ctxlab.plot(int(n) for n in 'two')"):
        assert not shell.run_cell(own_bug).success
        assert "Traceback" in "".join(shown.pop())


def test_the_plot_of_a_sweep_draws_accuracy_and_cost_and_names_its_origin():
    made = ctxlab.plot(sweep_rows(), by="task")
    accuracy, cost = (ax.lines[0].get_xydata().tolist() for ax in made.axes)
    assert (accuracy, cost) == ([[1_000, 0.75], [8_000, 0.25]], [[1_000, 0.01], [8_000, 0.08]])
    assert any("Recorded: invented (not Claude); 8 trials" in text.get_text() for text in made.texts)
    assert style.png(made)  # A label that would be bad mathtext is drawn as it is.


def test_the_plot_of_a_session_goes_on_the_callers_axes():
    made = Figure()
    turns = ctxlab.described(3, "claude-sonnet-5-6", base=10_000, output=1_000)
    assert ctxlab.plot(ctxlab.run_session(turns, ttl=None), ax=made.subplots()) is made
    tokens, usd = made.axes[0].lines[0].get_data()
    assert list(tokens) == [10_000, 11_000, 12_000]
    assert list(usd) == pytest.approx([0.030, 0.032, 0.034])
    assert "Simulated: claude-sonnet-5-6" in made.axes[0].get_title("left")
    with pytest.raises(ValueError, match="y must be 'usd'"):
        ctxlab.plot(ctxlab.run_session(turns), y="accuracy")


def test_the_plot_counts_failed_trials_and_refuses_when_none_is_left():
    rows = sweep_rows()
    rows.loc[4:, ["outcome", "tokens", "error"]] = "error", math.nan, "credit balance is too low"
    assert "8 trials, of which 4 not scored" in ctxlab.plot(rows).get_label()
    with pytest.raises(ValueError, match="credit balance is too low"):
        ctxlab.plot(rows[4:])


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def session(model="claude-sonnet-5-6", base=10_000):
    return ctxlab.run_session(ctxlab.described(3, model, base=base, output=1_000), ttl=None)


def test_sessions_that_are_compared_each_get_their_own_total():
    rows = pd.concat(pd.DataFrame(session(base=base)).assign(base=base) for base in (10_000, 20_000))
    made = ctxlab.plot(rows, by="base")
    totals = [views.dollars(0.030 + 0.032 + 0.034), views.dollars(0.050 + 0.052 + 0.054)]
    assert legend(made.axes[0]) == [f"10000: {totals[0]}", f"20000: {totals[1]}"]
    assert "$" not in made.get_suptitle()


def test_a_second_plot_on_an_axes_keeps_the_first_in_view_and_both_origins():
    ax = Figure().subplots()
    ax.set_title("Mine")
    ctxlab.plot(sweep_rows().assign(usd=0.0), y="usd", ax=ax)
    ctxlab.plot(session(), ax=ax)
    ctxlab.plot(session("claude-haiku-4-5"), ax=ax)
    assert ax.get_ylim()[1] > 0.034 and len({line.get_color() for line in ax.lines}) == 3 and not ax.texts
    caption = " ".join(ax.get_title("left").split())
    assert "invented (not Claude)" in caption and "sonnet" in caption and caption.count("ctxlab") == 1
    assert [name.split(":")[0] for name in legend(ax)] == [
        "invented",
        "claude-sonnet-5-6",
        "claude-haiku-4-5",
    ]
    assert ax.get_title().strip() == "Mine"


def test_the_plot_of_a_session_marks_edits_and_owns_up_to_requests_that_cannot_be_sent():
    turns = ctxlab.described(4, "claude-haiku-4-5", base=1_000, output=0, result=110_000)
    assert "would refuse 2 of these requests" in ctxlab.plot(ctxlab.run_session(turns)).get_label()
    rows = ctxlab.run_session(turns[:2], ctxlab.Policy(compact=ctxlab.Compact(100_000)))
    made = ctxlab.plot(rows)
    assert made.axes[0].collections[0].get_offsets().tolist() == [[rows[1].context, rows[1].usd]]
    assert "ring" in made.get_label() and "refuse" not in made.get_label()


def test_models_are_not_pooled_and_trials_with_no_price_have_one_panel():
    rows = pd.concat([sweep_rows(), sweep_rows().assign(model="other", outcome="wrong")]).drop(columns="usd")
    (ax,) = ctxlab.plot(rows).axes
    assert [line.get_ydata().tolist() for line in ax.lines] == [[0.75, 0.25], [0, 0]]
    assert legend(ctxlab.plot(rows, by=["model", "source"]).axes[0]) == [
        "invented, recorded",
        "other, recorded",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"rows": []}, "no rows"), ({"x": "turn"}, "trials of a sweep"), ({"by": "plan"}, "among turn, at"),
     ({"ax": []}, "ax takes"), ({"ax": Figure()}, "ax takes")],
)  # fmt: skip
def test_the_plot_says_what_is_wrong_with_its_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        ctxlab.plot(**{"rows": session()} | arguments)
