"""What the lesson shows besides the quizzes: sample questions, tables, the progress chart and Anki."""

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
from ctxlab.study.questions import bank, covered, exams, topics
from ctxlab.study.quiz import button, prose
from ctxlab.study.sittings import drills, schedule
from ctxlab.views import style
from ctxlab.views.controls import Panel, menu
from ctxlab.views.results import Shown

BY_TOPIC = "By topic"


def question(name: str, seed: int = 0) -> Shown:
    """The question or drill with this id, its answer folded away. `seed` draws a drill's numbers."""
    pool = drills(Random(seed)) if name.startswith("drill:") else bank()
    for candidate in pool:
        if candidate.id == name:
            return Shown(folded(candidate), candidate.text)
    raise ValueError(f"There is no question {name!r}.")


def coverage(exam: str) -> pd.DataFrame:
    """By domain: its official weight, its share of a mock, and how many questions and drills it has."""
    reached, pool = covered(exam), [*bank(), *drills(Random(0))]
    rows = {
        domain: {
            "of the exam": f"{weight:g}%",
            "of a mock": f"{weight / sum(reached.values()):.0%}" if domain in reached else "not covered",
            "questions": sum(q.domains.get(exam) == domain for q in pool if q.options),
            "drills": sum(q.domains.get(exam) == domain for q in pool if q.worked),
        }
        for domain, weight in exams()[exam].weights.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("domain")


def progress_chart(scores: Mapping[str, tuple[int, int]], exam: str, whose: str) -> Figure:
    """`scores` is (right, answered) for domains of `exam`, or for topics if that is `BY_TOPIC`."""
    weights = dict.fromkeys(topics(), 1.0) if exam == BY_TOPIC else exams()[exam].weights
    reached = weights if exam == BY_TOPIC else covered(exam)
    lost = {name: weights[name] * (1 - right / answered) for name, (right, answered) in scores.items()}
    weakest = [name for name in lost if lost[name] == max(lost.values()) > 0]
    made, ax = style.figure(size=(8.5, 1.8 + 0.3 * len(weights)))
    for row, name in enumerate(weights):
        note = "not tried" if name in reached else "not covered"
        if name in scores:
            right, answered = scores[name]
            ax.barh(row, right / answered, color=style.ORANGE if name in weakest else style.SKY)
            style.interval(ax, row, *interval([right], [answered]), style.BLACK, shape="across")
            note = f"{right} of {answered}"
        ax.text(1.02, row, note, va="center")
    labels = [
        name if exam == BY_TOPIC else f"{name} ({weight:g}% of exam)" for name, weight in weights.items()
    ]
    ax.set_yticks(range(len(weights)), labels)
    ax.set(xlim=(0, 1), ylim=(len(weights) - 0.5, -0.5), xlabel="Questions right at the latest attempt")
    style.in_percent(ax.xaxis)
    title = f"Study next: {', '.join(weakest[:3])}" if weakest else "No misses so far"
    return style.finish(made, title, f"{exam}. {whose}. Lines are 95% Wilson intervals")


def progress_panel(start: str | None = None) -> Panel:
    choice, view = menu([*exams(), BY_TOPIC], start), widgets.HTML()

    def draw() -> None:
        exam, pool = choice.value, (*bank(), *drills(Random(0)))
        group_of = {q.id: q.topic if exam == BY_TOPIC else q.domains.get(exam, "") for q in pool}
        if not (scores := progress.scores(progress.answers(), group_of)):
            raise ValueError("No answers are saved for this yet. Start with some practice.")
        chart = progress_chart(scores, exam, "Your saved answers")
        gaps = "" if exam == BY_TOPIC else f"<p>Within its domains, we do not cover {exams()[exam].gaps}.</p>"
        waits = [at - time.time() for at in schedule().values()]
        due, soon = sum(wait <= 0 for wait in waits), sum(0 < wait <= 86_400 for wait in waits)
        view.value = prose(
            f'<img style="max-width:100%" alt="{html.escape(str(chart.get_label()))}" '
            f'src="data:image/png;base64,{style.png(chart)}">{gaps}'
            f"<p>Due for review: {due} now, and {soon} more within a day. "
            f"Saved in {markup(str(progress.progress_file()))}</p>"
        )

    still = "In JupyterLab, press Show my progress here for your own chart."
    return Panel(
        [widgets.HBox([choice, button("Show my progress", draw, view)]), view], {"text/plain": still}
    )


def anki_panel() -> Panel:
    name, notice = widgets.Text("ctxlab-anki.txt", description="File"), widgets.HTML()

    def export() -> None:
        notice.value = markup(f"Wrote {export_anki(name.value)} cards to {name.value}.")

    still = "In JupyterLab, name a file and press Export to Anki here."
    return Panel(
        [widgets.HBox([name, button("Export to Anki", export, notice)]), notice], {"text/plain": still}
    )
