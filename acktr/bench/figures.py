"""Draws a suite's learning curves and its normalised scores."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from acktr.bench.results import curve_steps
from acktr.bench.summary import TaskSummary, mean_of, overall, recipes_of
from acktr.plotting.plots import PALETTE

_MARKERS = {"ACKTR": "*", "A2C": "x"}  # the published scores that are drawn


def curves(tasks: Sequence[TaskSummary]) -> Figure:
    columns = len(tasks) if len(tasks) < 4 else 4 if len(tasks) > 6 else math.ceil(len(tasks) / 2)
    rows, colors = math.ceil(len(tasks) / columns), _colors(tasks)
    figure = Figure((max(7, 3.8 * columns), 3 * rows + 1.1 + 0.1 * len(colors)), layout="constrained")
    marks: dict[str, dict[str, Any]] = {}
    for index, task in enumerate(tasks):
        axes = figure.add_subplot(rows, columns, index + 1)
        for recipe, seeds in task.recipes.items():
            x, mean = curve_steps(seeds[0].run.steps), mean_of([result.curve for result in seeds])
            axes.plot(x, mean.value, color=colors[recipe], linewidth=1.5)
            axes.fill_between(x, mean.low, mean.high, color=colors[recipe], alpha=0.18, linewidth=0)
        if task.threshold is not None:
            axes.axhline(task.threshold, **marks.setdefault("threshold", {"color": "0.5", "linestyle": ":"}))
        budget = max(result.run.steps for result in task.results)
        for row in task.published:
            if row.like == "training" and row.algorithm in _MARKERS and row.timesteps <= budget:
                own = row is task.paper
                style = {"marker": _MARKERS[row.algorithm], "markersize": 10, "linestyle": "", "color": "k"}
                style |= {} if own else {"markerfacecolor": "none"}
                label = f"{row.algorithm}, {'in the paper' if own else row.source.partition(' (')[0]}"
                axes.plot(row.timesteps, row.score, **marks.setdefault(label, style))
        _finish(axes, task.name)
        axes.set(xlim=(0, 1.04 * budget), xlabel="Environment steps")
        axes.set_ylabel("" if index % columns else "Mean of the last 100 episodes")
        axes.xaxis.set(
            major_locator=MaxNLocator(5, steps=[1, 2, 2.5, 5]), major_formatter=EngFormatter(sep="")
        )
    _legend(figure, {recipe: {"color": color} for recipe, color in colors.items()} | marks)
    figure.suptitle("Mean over seeds, with its 95% bootstrap interval", fontsize=10, color="0.4")
    return figure


def score_figure(tasks: Sequence[TaskSummary]) -> Figure:
    colors, (shared, means) = _colors(tasks), overall(tasks)
    names = [_drawable(task.name) for task in tasks] + (
        [f"Interquartile mean\nof {len(shared)} tasks"] if len(shared) > 1 else []
    )
    figure = Figure((8, 1.7 + len(names) * (0.25 + 0.12 * len(colors))), layout="constrained")
    axes = figure.add_subplot()
    for index, (recipe, color) in enumerate(colors.items()):
        offset = 0.7 * ((index + 0.5) / len(colors) - 0.5)
        for row, task in enumerate(tasks):
            if recipe in task.recipes:
                seeds = task.normalised(recipe)
                axes.plot(seeds, np.full(len(seeds), row + offset), "o", color=color, markersize=5, alpha=0.7)
        if len(shared) > 1:
            axes.plot(means[recipe][1:], [len(tasks) + offset] * 2, color=color, linewidth=2)
            axes.plot(means[recipe].value, len(tasks) + offset, "D", color=color)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    for level in (0, 1):
        axes.axvline(level, color="0.5", linewidth=0.8)
    with_paper = {task.paper is not None for task in tasks}
    tops = [
        top
        for top, used in (("the paper's ACKTR", True), ("the best mean here", False))
        if used in with_paper
    ]
    axes.set_xlabel(f"0 is a random policy; 1 is {', or else '.join(tops)}")
    _finish(axes, "Each seed's last 100 training episodes")
    _legend(
        figure, {recipe: {"color": color, "marker": "o", "linestyle": ""} for recipe, color in colors.items()}
    )
    return figure


def _colors(tasks: Sequence[TaskSummary]) -> dict[str, Any]:
    return {recipe: PALETTE[index % len(PALETTE)] for index, recipe in enumerate(recipes_of(tasks))}


def _drawable(text: str) -> str:
    """With escapes for the characters that the font lacks, which would all be drawn as the same box."""
    glyphs = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    return "".join(char if ord(char) in glyphs else char.encode("unicode_escape").decode() for char in text)


def _finish(axes: Axes, title: str) -> None:
    axes.set_title(_drawable(title), parse_math=False, fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> None:
    labels = [textwrap.fill(_drawable(label), 60, break_on_hyphens=False) for label in styles]
    columns = max(1, int(12 * figure.get_figwidth()) // (8 + min(max(map(len, labels)), 60)))
    handles = [Line2D([], [], **style) for style in styles.values()]
    legend = figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
