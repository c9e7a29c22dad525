"""The plots of a run, each as an SVG image."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from epd_core.objectives import Objectives
from epd_lab.runs.model import STAGES, Row
from epd_lab.runs.summary import Summary, column

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PINK, GREY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#8a939e",
)
_STAGE_COLOURS = dict(zip(STAGES, (PINK, ORANGE, BLUE, GREEN, GREY), strict=True))
_OBJECTIVE_LINE: dict[str, Any] = {"color": "#1c2530", "ls": "--", "lw": 1, "label": "objective"}
_MAX_ENGINES_SHOWN = 16
# This floor keeps a zero visible on a logarithmic axis.
_MIN_PLOTTED_S = 1e-4


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    svg: bytes


def plots(rows: Sequence[Row], summary: Summary) -> list[Plot]:
    objectives = summary.attainment.objectives if summary.attainment else Objectives()
    done = [row for row in rows if row.ok]
    of_all = "A curve that stops short of 100% shows failures."
    candidates: list[tuple[object, str, str, Callable[[Axes], None]]] = [
        (done, "Time to first token", of_all, lambda axes: _cdf(axes, rows, "ttft_s", None)),
        (
            summary.tpot_s,
            "Time per output token",
            of_all,
            lambda axes: _cdf(axes, rows, "tpot_s", objectives.tpot_s),
        ),
        (
            rows,
            "TTFT through the run",
            "A steady climb means that requests come faster than they are served.",
            lambda axes: _timeline(axes, rows),
        ),
        (
            rows,
            "Requests in flight",
            "Those without a first token are queued, in prefill or in transfer.",
            lambda axes: _in_flight(axes, rows),
        ),
        (
            done,
            "TTFT against prompt length",
            "Points far above their neighbours waited; those far below hit the cache.",
            lambda axes: _by_length(axes, done, objectives),
        ),
        (
            summary.breakdown,
            "Where TTFT went",
            "Means, with requests grouped by their TTFT.",
            lambda axes: _breakdown(axes, done, list(summary.breakdown)),
        ),
        (
            summary.engines,
            "Requests by engine",
            f"Completed requests, on the {_MAX_ENGINES_SHOWN} busiest engines at most.",
            lambda axes: _engines(axes, summary),
        ),
    ]
    return [Plot(title, text, _svg(draw)) for wanted, title, text, draw in candidates if wanted]


def _svg(draw: Callable[[Axes], None]) -> bytes:
    with mpl.rc_context({"font.size": 9, "svg.hashsalt": "report", "text.parse_math": False}):
        figure = Figure(figsize=(5.4, 3.1), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8ebef", linewidth=0.7)
        axes.set_axisbelow(True)
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside upper center", ncols=3, frameon=False, markerscale=2)
        image = io.BytesIO()
        figure.savefig(image, format="svg", dpi=170, metadata={"Date": None, "Creator": None})
    return image.getvalue()


def _time_label(value_s: float, _position: float) -> str:
    return f"{value_s * 1000:g} ms" if 0 < value_s < 1 else f"{value_s:g} s"


def _log_time(axis: Axis, low_s: float, high_s: float) -> None:
    """Labels a logarithmic axis so that both a narrow and a wide range get a few ticks."""
    if high_s < 8 * low_s:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high_s < 300 * low_s else (1,)))
    axis.set_major_formatter(_time_label)
    axis.set_minor_formatter(NullFormatter())


def _log_time_y(axes: Axes, label: str) -> None:
    axes.set(yscale="log", ylabel=label)
    _log_time(axes.yaxis, *axes.get_ylim())


def _cdf(axes: Axes, rows: Sequence[Row], name: str, limit_s: float | None) -> None:
    values_s = np.maximum(np.sort(column(rows, name)), _MIN_PLOTTED_S)
    shares = np.arange(len(values_s) + 1) / (len(values_s) + sum(not row.ok for row in rows))
    axes.step([values_s[0], *values_s], shares, where="post", color=BLUE)
    if limit_s:
        axes.axvline(limit_s, **_OBJECTIVE_LINE)
    axes.set(xscale="log", ylim=(0, 1.02), ylabel="requests sent")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _log_time(axes.xaxis, *axes.get_xlim())


def _scatter(axes: Axes, done: Sequence[Row], x: str) -> None:
    for handed_off, label, colour in ((False, "on one engine", BLUE), (True, "handed off", ORANGE)):
        if part := [row for row in done if bool(row.prefill_engine) == handed_off]:
            ttfts_s = np.maximum(column(part, "ttft_s"), _MIN_PLOTTED_S)
            # The points are drawn as pixels, so the page stays small however long the run is.
            axes.scatter(
                column(part, x), ttfts_s, 9, colour, alpha=0.6, lw=0, label=label, rasterized=True
            )


def _timeline(axes: Axes, rows: Sequence[Row]) -> None:
    _scatter(axes, [row for row in rows if row.ok], "sent_s")
    if failed := [(row.sent_s, max(row.e2e_s, _MIN_PLOTTED_S)) for row in rows if not row.ok]:
        sent_s, ended_s = zip(*failed, strict=True)
        label = "failed after this long"
        axes.scatter(sent_s, ended_s, 16, RED, marker="x", lw=0.9, label=label, rasterized=True)
    axes.set_xlabel("sent, seconds into the run")
    _log_time_y(axes, "TTFT")


def _in_flight(axes: Axes, rows: Sequence[Row]) -> None:
    sent_s = np.sort([row.sent_s for row in rows])
    ended_s = np.sort([row.sent_s + row.e2e_s for row in rows])
    started_s = np.sort([r.sent_s + (r.e2e_s if r.ttft_s is None else r.ttft_s) for r in rows])
    times_s = np.linspace(sent_s[0], ended_s[-1], 500)
    sent, started, ended = (
        np.searchsorted(events_s, times_s, "right") for events_s in (sent_s, started_s, ended_s)
    )
    labels = ["streaming", "before the first token"]
    axes.stackplot(times_s, started - ended, sent - started, labels=labels, colors=[BLUE, ORANGE])
    axes.set(xlabel="seconds into the run", ylabel="requests")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))


def _by_length(axes: Axes, done: Sequence[Row], objectives: Objectives) -> None:
    _scatter(axes, done, "prompt_tokens")
    if objectives.ttft_s or objectives.ttft_per_1k_s:
        lengths = np.linspace(1, max(row.prompt_tokens for row in done), 60)
        limits_s = [objectives.ttft_limit_s(length) for length in lengths]
        axes.plot(lengths, limits_s, **_OBJECTIVE_LINE)
    axes.set_xlabel("prompt tokens")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _log_time_y(axes, "TTFT")


def _breakdown(axes: Axes, done: Sequence[Row], stages: Sequence[str]) -> None:
    ranked = sorted(done, key=lambda row: row.ttft_s or 0)
    half, most = len(ranked) // 2, len(ranked) * 9 // 10
    bands = {
        "slowest 10%": ranked[most:],
        "next 40%": ranked[half:most],
        "faster half": ranked[:half],
    }
    bands = {name: band for name, band in bands.items() if band}

    def means_s(name: str) -> list[float]:
        return [sum(column(band, name)) / len(band) for band in bands.values()]

    left_s = np.zeros(len(bands))
    for stage in stages:
        colour = _STAGE_COLOURS[stage]
        axes.barh(list(bands), means_s(stage), 0.6, left_s, color=colour, label=STAGES[stage])
        left_s += means_s(stage)
    rest_s = np.maximum(means_s("ttft_s") - left_s, 0)
    if (rest_s > 0.01 * left_s).any():
        axes.barh(list(bands), rest_s, 0.6, left_s, color="#d5dae0", label="not reported")
    axes.grid(axis="y", visible=False)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.xaxis.set_major_formatter(_time_label)


def _engines(axes: Axes, summary: Summary) -> None:
    engines = summary.engines
    busiest = sorted(engines, key=lambda e: -engines[e].answered - engines[e].prefilled_for_others)
    names = sorted(busiest[:_MAX_ENGINES_SHOWN], reverse=True)
    answered = [engines[name].answered for name in names]
    prefilled = [engines[name].prefilled_for_others for name in names]
    places = range(len(names))
    axes.barh(places, answered, 0.6, color=BLUE, label="answered")
    if any(prefilled):
        axes.barh(places, prefilled, 0.6, answered, color=ORANGE, label="prefilled for another")
    axes.set_yticks(places, [name[-28:] for name in names])
    axes.grid(axis="y", visible=False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
