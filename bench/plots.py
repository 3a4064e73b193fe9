"""The agents' plots, each as an SVG image."""

import io
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .agents import figures
from .agents.figures import Trial
from .agents.plans import OURS, SETUPS
from .agents.traces import TRACES
from .report import MIB

#: Okabe and Ito's, which colour-blind readers can tell apart.
PALETTE = ["#D55E00", "#CC79A7", "#E69F00", "#009E73", "#56B4E9", "#0072B2", "#000000"]
COLOURS = dict(zip(SETUPS, PALETTE, strict=True))


def style(setup: str) -> dict[str, Any]:
    return {"label": setup, "color": COLOURS[setup], "linewidth": 2.4 if setup == OURS else 1.4}


def draw_trial(trial: Trial, start: Axes, end: Axes, memory: Axes) -> None:
    for setup, found in trial.items():
        for axes, until in ((start, "start"), (end, "end")):
            if samples := figures.times(found, until):
                axes.ecdf(samples, **style(setup))
        at, used = zip(*found["memory"], strict=True)
        memory.plot(at, [size / MIB for size in used], **style(setup))
    start.set(xlabel="to the first call of the model, s", ylabel="share of agents", xlim=0)
    end.set(xlabel="to the answer, s", ylabel="share of agents", xlim=0)
    memory.set(xlabel="time, s", ylabel="the host's memory, MiB", ylim=0)


def draw_peaks(trials: dict[str, Trial], axes: Axes) -> None:
    setups = list(next(iter(trials.values())))
    width = 0.8 / len(setups)
    for number, setup in enumerate(setups):
        places = [place - 0.4 + width * (number + 0.5) for place in range(len(trials))]
        peaks = [figures.peak(trial[setup]) if setup in trial else 0 for trial in trials.values()]
        axes.bar_label(axes.bar(places, peaks, width, **style(setup)), fmt="%.0f")
    axes.set_xticks(range(len(trials)), [title.replace(", ", "\n") for title in trials])
    axes.set(ylabel="the host's peak memory, MiB")
    axes.margins(y=0.1)


def svg(figure: Figure, title: str) -> bytes:
    figure.suptitle(title)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image := io.BytesIO(), format="svg")
    return image.getvalue()


def draw(trials: dict[str, Trial]) -> Iterator[tuple[str, bytes]]:
    """Each comes with its title."""
    of_one = {title: it for title, it in trials.items() if title.partition(",")[0] in TRACES}
    if of_one:
        figure = Figure((11, 3.6), layout="constrained")
        draw_peaks(of_one, figure.subplots())
        yield "peak memory", svg(figure, "peak memory")
    for title in (title for title in trials if title not in of_one):
        figure = Figure((11, 3.4), layout="constrained")
        draw_trial(trials[title], *figure.subplots(1, 3))
        yield title, svg(figure, title)
