"""`polia compare`: sets two evaluations side by side, row by row."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import PoliaError
from ..terminal import printable, table
from . import results
from .baselines import baseline_notes
from .intervals import mean_difference
from .journal import Record, write_lines

_SHOWN_ROWS = 10

Pair = tuple[Record, Record]


def pair_rows(first: Sequence[Record], second: Sequence[Record]) -> list[Pair]:
    """The rows that both have, with the same images, question, reference and true boxes."""

    def keyed(predictions: Sequence[Record]) -> Iterator[tuple[tuple[str, int], Record]]:
        seen: Counter[str] = Counter()
        for prediction in predictions:
            key = json.dumps([prediction["id"], prediction.get("reference"), prediction.get("true_boxes")])
            seen[key] += 1
            yield (key, seen[key]), prediction

    others = dict(keyed(second))
    return [(prediction, others[key]) for key, prediction in keyed(first) if key in others]


def _scored(pairs: Sequence[Pair], metric: str) -> list[Pair]:
    return [pair for pair in pairs if all(prediction.get(metric) is not None for prediction in pair)]


def _is_incomplete(pairs: Sequence[Pair], metric: str) -> bool:
    """Whether a score that both sides should have is missing. A mean of the others would be biased."""
    return len(_scored(pairs, metric)) < sum(metric in first and metric in second for first, second in pairs)


def _change(pair: Pair, metric: str) -> float:
    return pair[1][metric] - pair[0][metric] if _scored([pair], metric) else 0.0


def _table(name: str, pairs: Sequence[Pair]) -> str:
    lines = [[name, "rows", "first", "second", "change in points (95% interval)", "better", "worse"]]
    for metric, heading in results.METRICS.items():
        if (scored := _scored(pairs, metric)) and not _is_incomplete(pairs, metric):
            changes = [_change(pair, metric) for pair in scored]
            mean, low, high, rows = mean_difference(changes, [first["image"] for first, _ in scored])
            means = (f"{sum(pair[side][metric] for pair in scored) / rows:.1%}" for side in (0, 1))
            moved = (f"{sum(sign * change > 0 for change in changes):,}" for sign in (1, -1))
            interval = f"{100 * mean:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
            lines.append([f"  {heading}", f"{rows:,}", *means, interval, *moved])
    return table(lines)


def _compare(name: str, folders: Sequence[Path]) -> tuple[list[Record], bool]:
    """Prints the comparison. Returns the rows whose scores differ, and whether the judge's are incomplete."""
    (first_results, first), (second_results, second) = map(results.load, folders)
    if not (pairs := pair_rows(first, second)):
        print(f"{name}: the two have no row in common.\n")
        return [], False
    print(_table(name, pairs))
    for side, own in (("First", first_results), ("Second", second_results)):
        print("".join(f"{side}: {note}\n" for note in baseline_notes(own)), end="")
    if len(pairs) < max(len(first), len(second)):
        only_first, only_second = len(first) - len(pairs), len(second) - len(pairs)
        print(f"Left out: {only_first:,} rows only in the first, {only_second:,} in the second.")
    settings = [side["settings"] | {"judge_model": side.get("judge_model")} for side in (first_results, second_results)]
    if differing := [
        setting for setting in settings[0] | settings[1] if settings[0].get(setting) != settings[1].get(setting)
    ]:
        print(f"The two differ in {', '.join(differing)}.")
    changed = [pair for pair in pairs if any(_change(pair, metric) for metric in results.METRICS)]
    # Rows that got worse come first: they are the ones to read.
    changed.sort(key=lambda pair: [_change(pair, metric) for metric in results.METRICS])
    flipped = [pair for pair in changed if _change(pair, "accuracy")]
    for before, after in flipped[:_SHOWN_ROWS]:
        texts = before["question"], before.get("reference"), before.get("answer"), after.get("answer")
        verdict = "now right" if after["accuracy"] else "now wrong"
        place = printable(str(after.get("source")).rpartition(", ")[2])
        question, reference, old, new = (printable(text or "(none)") for text in texts)
        print(f"  {verdict}, {place}: {question} [{reference}] {old} -> {new}")
    if len(flipped) > _SHOWN_ROWS:
        print(f"  and {len(flipped) - _SHOWN_ROWS:,} more; --changes FILE saves them all")
    print()
    changes = [{"set": name, "first": before, "second": after} for before, after in changed]
    return changes, _is_incomplete(pairs, "judge")


def _sets(folder: Path) -> dict[str, Path]:
    found = [*folder.glob(results.RESULTS_FILE), *sorted(folder.glob(f"*/{results.RESULTS_FILE}"))]
    if not found:
        raise PoliaError(f"{folder} holds no finished evaluation; give an output_dir of `polia eval`")
    return {path.parent.resolve().name: path.parent for path in found}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="polia compare", description="Compares two evaluations, row by row.")
    for name in ("first", "second"):
        parser.add_argument(name, type=Path, help="an output_dir of `polia eval`, or one set's folder in it")
    parser.add_argument("--changes", type=Path, help="a new JSON Lines file for every row whose score differs")
    options = parser.parse_args(arguments)
    if options.changes and options.changes.exists():
        raise PoliaError(f"{options.changes} already exists")
    first, second = _sets(options.first), _sets(options.second)
    if len(first) == len(second) == 1:  # rows are matched by content, whatever their files were called
        second = dict(zip(first, second.values(), strict=True))
    if not (shared := [name for name in first if name in second]):
        raise PoliaError(f"no set is in both: the first has {', '.join(first)}, the second {', '.join(second)}")
    compared = {name: _compare(name, [first[name], second[name]]) for name in shared}
    if alone := sorted(first.keys() ^ second.keys()):
        print(f"In only one of the two: {', '.join(alone)}.")
    if options.changes:
        write_lines(options.changes, [row for changes, _ in compared.values() for row in changes])
    if incomplete := [name for name, (_, is_incomplete) in compared.items() if is_incomplete]:
        raise PoliaError(
            f"the judge's scores of {', '.join(incomplete)} are incomplete, so they are not compared; "
            "run `polia eval` again to fill them in"
        )
