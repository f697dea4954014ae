"""Puts a run's page together."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from urllib.parse import quote

from ..files import write_whole
from ..run_folder import METRICS_FILE, REPORT_FILE, SAMPLES_PAGE, read_record, samples_folder
from . import charts
from .log import Series, read_log
from .rendering import template
from .samples import read_snapshots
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
        template("page.html").render,
        name=run.resolve().name,
        record=read_record(run) or {},
        log=log,
        sections=_sections({"training": log.training, "held out": log.held_out}, log.last_step),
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


def write_overlay(runs: list[Path], output: Path) -> Path:
    """The curves of several runs on shared axes, and the settings in which they differ."""
    home = Path(os.path.commonpath([run.resolve().parent for run in runs]))
    named = {str(run.resolve().relative_to(home)): run for run in runs}
    logs = {name: read_log(run / METRICS_FILE) for name, run in named.items()}
    last_step = max(log.last_step for log in logs.values())
    held_out = _sections({name: log.held_out for name, log in logs.items()}, last_step)
    training = _sections({name: log.training for name, log in logs.items()}, last_step)
    records = [read_record(run) or {} for run in named.values()]
    settings = [
        {"method": record.get("method"), "rows": record.get("rows")} | record.get("settings", {}) for record in records
    ]
    values = {name: [own.get(name) for own in settings] for own in settings for name in own}
    differing = {name: own for name, own in values.items() if any(value != own[0] for value in own)}
    write_whole(
        output,
        template("overlay.html").render(runs=list(named), held_out=held_out, training=training, settings=differing),
    )
    return output


def _sections(
    sources: Mapping[str, Mapping[str, Series]], last_step: int
) -> dict[str, list[tuple[Topic, charts.Chart]]]:
    """`sources` has each line's series, by metric."""
    sections = defaultdict(list)
    for name, topic in topics([name for source in sources.values() for name in source]).items():
        series = {kind: source[name] for kind, source in sources.items() if name in source}
        sections[topic.section].append((topic, charts.lay_out(series, last_step)))
    return sections
