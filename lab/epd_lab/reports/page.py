"""A run as one HTML page that needs no other file, no script and no network."""

import base64
from importlib.resources import files

import jinja2

from epd_lab.reports.plots import plots
from epd_lab.reports.tables import percent_text, time_text
from epd_lab.reports.text import summary_facts, summary_tables, title
from epd_lab.runs.model import Run
from epd_lab.runs.summary import Summary


def render_page(run: Run, summary: Summary) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = files("epd_lab.reports").joinpath("page.html.j2").read_text(encoding="utf-8")
    start = run.start
    conditions = {"model": start.model, "started": start.started_at, **start.settings}
    return environment.from_string(template).render(
        title=title(summary),
        simulated=summary.source == "simulate",
        headlines=_headlines(summary),
        facts=summary_facts(summary),
        warnings=summary.warnings,
        tables=summary_tables(summary),
        plots=plots(run.rows, summary),
        conditions={name: value for name, value in conditions.items() if value not in ("", None)},
    )


def _headlines(summary: Summary) -> dict[str, str]:
    headlines = {"completed": percent_text(summary.completion_rate)}
    if summary.attainment:
        headlines["met the objectives"] = percent_text(summary.attainment.both)
    for name, stats in (("TTFT", summary.ttft_s), ("TPOT", summary.tpot_s)):
        if stats:
            headlines[f"{name} p90"] = time_text(stats.p90)
    if summary.max_gap_s:
        headlines["longest pause"] = time_text(summary.max_gap_s.max)
    if summary.cache_hit_rate is not None:
        headlines["cache hits"] = percent_text(summary.cache_hit_rate)
    return headlines
