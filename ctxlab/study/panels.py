"""The weak-topic chart, the Anki button, and a question or table for reading without a kernel."""

import html
import time
from collections.abc import Mapping

import ipywidgets as widgets
import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure

from ctxlab.experiments.intervals import interval
from ctxlab.study import progress
from ctxlab.study.cards import export_anki, folded, markup
from ctxlab.study.questions import Question, topics
from ctxlab.study.quiz import button, prose
from ctxlab.study.sittings import schedule
from ctxlab.views import style
from ctxlab.views.controls import Panel


def show_question(question: Question) -> None:
    display({"text/html": folded(question), "text/plain": question.text}, raw=True)


def show_claims(table: pd.DataFrame) -> None:
    """Every word of the table: pandas would cut the long cells short."""
    rows = [("th", list(table.columns)), *(("td", list(row)) for row in table.itertuples(index=False))]
    cells = (
        "".join(f'<{tag} style="text-align:left">{markup(text)}</{tag}>' for text in row) for tag, row in rows
    )
    page = f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
    display({"text/html": page, "text/plain": "\n".join(" | ".join(row) for _, row in rows)}, raw=True)


def weak_topics(scores: Mapping[str, tuple[int, int]], whose: str) -> Figure:
    """`scores` is (right, answered) by topic, weakest first."""
    made, ax = style.figure(size=(8.5, 4.6))
    names = [*scores, *(topic for topic in topics() if topic not in scores)]
    shares = [right / answered for right, answered in scores.values()]
    weakest = [name for name, share in zip(scores, shares, strict=True) if share == min(shares) < 1]
    ax.barh(
        range(len(scores)), shares, color=[style.ORANGE if name in weakest else style.SKY for name in scores]
    )
    for row, (right, answered) in enumerate(scores.values()):
        ax.hlines(row, *interval([right], [answered]), color=style.BLACK, linewidth=1)
    for row, name in enumerate(names):
        ax.text(1.02, row, "{} of {}".format(*scores[name]) if name in scores else "not tried", va="center")
    ax.set_yticks(range(len(names)), names)
    ax.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5), xlabel="Questions right at the latest attempt")
    style.in_percent(ax.xaxis)
    title = f"Study next: {', '.join(weakest[:3])}" if weakest else "No misses so far"
    return style.finish(made, title, f"{whose}. Lines are 95% Wilson intervals")


def progress_panel() -> Panel:
    view = widgets.HTML()

    def draw() -> None:
        history = progress.answers()
        if not history:
            raise ValueError("No answers are saved yet. Start with some practice.")
        chart = weak_topics(progress.topic_scores(history), "Your saved answers")
        waits = [at - time.time() for at in schedule().values()]
        due, soon = sum(wait <= 0 for wait in waits), sum(0 < wait <= 86_400 for wait in waits)
        view.value = prose(
            f'<img style="max-width:100%" alt="{html.escape(str(chart.get_label()))}" '
            f'src="data:image/png;base64,{style.png(chart)}">'
            f"<p>Due for review: {due} now, and {soon} more within a day. "
            f"Saved in {markup(str(progress.progress_file()))}</p>"
        )

    still = "In JupyterLab, press Show my progress here for your own chart."
    return Panel([button("Show my progress", draw, view), view], {"text/plain": still})


def anki_panel() -> Panel:
    name, notice = widgets.Text("ctxlab-anki.txt", description="File"), widgets.HTML()

    def export() -> None:
        notice.value = markup(f"Wrote {export_anki(name.value)} cards to {name.value}.")

    still = "In JupyterLab, name a file and press Export to Anki here."
    return Panel(
        [widgets.HBox([name, button("Export to Anki", export, notice)]), notice], {"text/plain": still}
    )
