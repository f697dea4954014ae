"""Puts a run's page together."""

import logging
import math
import os
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from string import ascii_uppercase
from urllib.parse import quote

import jinja2

from ..files import write_whole
from ..run_folder import METRICS_FILE, REPORT_FILE, SAMPLES_PAGE, read_record, samples_folder
from . import charts
from .log import Log, read_log
from .samples import Sample, read_snapshots
from .tokens import SHADE_BOUNDS, stretches
from .topics import Topic, topics

logger = logging.getLogger(__name__)


def write_report(run: Path, output: Path | None = None) -> Path:
    """Returns the page's path. No page in the run's folder shows sampled groups: it links to one beside it."""
    log, (snapshots, problems) = read_log(run / METRICS_FILE), read_snapshots(run)
    if log.damaged_lines:
        problems.append(f"Lines of {METRICS_FILE} that cannot be read are left out: {log.damaged_lines:,}.")
    for problem in problems:
        logger.warning("%s", problem)
    render = partial(
        _template().render,
        name=run.resolve().name,
        record=read_record(run) or {},
        log=log,
        sections=_sections(log),
        phases=sorted(((name, x) for name, x in log.seconds.items() if x > 0), key=lambda phase: -phase[1]),
        problems=problems,
    )
    output, link = output or run / REPORT_FILE, None
    if snapshots and output.resolve().is_relative_to(run.resolve()):
        full_page = samples_folder(run) / SAMPLES_PAGE
        full_page.parent.mkdir(exist_ok=True)
        write_whole(full_page, render(snapshots=snapshots, link=None))
        snapshots, link = {}, quote(os.path.relpath(full_page, output.parent))
    write_whole(output, render(snapshots=snapshots, link=link))
    return output


def try_report(run: Path) -> Path | None:
    """For the end of a run, which no fault in its report may spoil."""
    try:
        return write_report(run)
    except Exception as error:
        logger.warning("The report was not written (%r). Try `polia report %s`.", error, run)
        return None


def _sections(log: Log) -> dict[str, list[tuple[Topic, charts.Chart]]]:
    sections = defaultdict(list)
    sources = {"training": log.training, "held out": log.held_out}
    for name, topic in topics([*log.training, *log.held_out]).items():
        series = {kind: source[name] for kind, source in sources.items() if name in source}
        sections[topic.section].append((topic, charts.lay_out(series, log.last_step)))
    return sections


def _ranked(samples: list[Sample]) -> list[tuple[Sample, int]]:
    """Each distinct rollout, with the number of times that it was sampled."""

    def rank(sample: Sample) -> float:
        first = next(iter(sample.figures.values()), None)
        return math.inf if first is None else -first

    alike = defaultdict(list)
    for sample in sorted(samples, key=rank):
        alike[repr(sample)].append(sample)
    return [(copies[0], len(copies)) for copies in alike.values()]


def _number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"  # the sum makes -0 into 0


def _duration(seconds: float) -> str:
    units = {"h": 3600, "min": 60, "s": 1, "ms": 1e-3}
    unit = next((name for name, size in units.items() if size <= seconds), "ms")
    return f"{_number(seconds / units[unit])} {unit}"


def _letters(index: int) -> str:
    """A to Z, then AA: written boxes go by letter, since true ones go by number."""
    return (_letters(index // 26 - 1) if index >= 26 else "") + ascii_uppercase[index % 26]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "duration": _duration, "letters": _letters}
    environment.filters |= {"ranked": _ranked, "stretches": stretches}
    environment.globals |= {"plot": charts, "shade_bounds": SHADE_BOUNDS}
    return environment.get_template("page.html")
