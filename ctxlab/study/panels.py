"""What the lesson shows besides the quizzes: sample questions, tables, the weak-topic chart and Anki."""

import html
import time
from collections.abc import Mapping
from random import Random

import ipywidgets as widgets
import pandas as pd
from matplotlib.figure import Figure

from ctxlab.experiments.intervals import interval
from ctxlab.study import progress
from ctxlab.study.cards import export_anki, folded, markup
from ctxlab.study.questions import bank, exams, topics
from ctxlab.study.quiz import button, prose
from ctxlab.study.sittings import drills, schedule
from ctxlab.views import style
from ctxlab.views.controls import Panel
from ctxlab.views.results import Shown


def question(name: str, seed: int = 0) -> Shown:
    """The question or drill with this id, its answer folded away. `seed` draws a drill's numbers."""
    pool = drills(Random(seed)) if name.startswith("drill:") else bank()
    for candidate in pool:
        if candidate.id == name:
            return Shown(folded(candidate), candidate.text)
    raise ValueError(f"There is no question {name!r}.")


def coverage() -> pd.DataFrame:
    """By topic: the written questions, the drills, and the written questions in each exam's domains."""
    rows = [
        {"topic": q.topic, "questions": not q.worked, "drills": bool(q.worked)}
        | {exam: not q.worked and exam in q.domains for exam in exams()}
        for q in (*bank(), *drills(Random(0)))
    ]
    counts = pd.DataFrame(rows).groupby("topic", sort=False).sum()
    counts.loc["All"] = counts.sum()
    return counts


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
        style.interval(ax, row, *interval([right], [answered]), style.BLACK, shape="across")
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
