"""Turns the JSON of `pytest bench --benchmark-json FILE` into Markdown tables and a plot.

    python -m bench.report RUN.json ...                               prints every table
    python -m bench.report RUN.json ... --write docs/benchmarks-loss.md   refreshes that page

A page asks for a table with a line `<!-- DEVICE | FAMILY | METRIC -->`, and the text up to `<!-- end -->` is
replaced. A block that the runs have no results for is left as it is. Where two runs hold the same group, the later
one replaces it whole, so that every ratio comes from one run.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

OURS, GEMM_FLOOR = "polia", "GEMM floor"
BLOCK = re.compile(r"(<!-- (\w+) \| (.+?) \| (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def seconds(value):
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms")
    return f"{value * scale:,.0f} {unit}" if value * scale >= 100 else f"{value * scale:#.3g}".rstrip(".") + f" {unit}"


def time_cell(row, rows):
    """The median, and its multiple of polia's, or else of the group's first row."""
    base = rows.get(OURS) or next(iter(rows.values()))
    return seconds(row["seconds"]) + ("" if row is base else f" ({row['seconds'] / base['seconds']:.2f}x)")


def memory_cell(row, _):
    size = row.get("allocated_bytes", row.get("peak_bytes"))
    plan = f" (plan: {row['planned_bytes'] / 1e9:.2f})" if "planned_bytes" in row else ""
    return None if size is None else f"{size / 1e9:.2f} GB" + plan


def error_cell(row, _):
    error = row.get("gradient_error")
    return None if error is None else f"{error:.2%}" if error >= 1e-4 else "<0.01%"


def sparse_cell(row, rows):
    if "columns_kept" not in row:
        return f"{error_cell(row, rows)} error" if row.get("row") == "polia, sparse" else None
    return f"{error_cell(row, rows)} error; {row['columns_kept']:.0%} of the lm_head's rows get a gradient"


def steps_cell(row, _):
    return f"{row['decode_steps']:.0f}" if "decode_steps" in row else None


METRICS = {"time": time_cell, "steps": steps_cell, "memory": memory_cell, "error": error_cell, "sparse": sparse_cell}


def load(paths):
    """{(device, family): {case: {row: metrics}}}, and a line on each run."""
    families, notes = defaultdict(dict), []
    for path in paths:
        run, groups = json.loads(path.read_text()), defaultdict(dict)
        for entry in run["benchmarks"]:
            metrics = entry["extra_info"] | {"seconds": entry["stats"]["median"], "hardware": run["hardware"]}
            groups[entry["group"] or entry["name"]][metrics.get("row") or entry["param"] or entry["name"]] = metrics
        for group, rows in groups.items():
            family, _, case = group.partition(": ")
            families[run["device"], family][case] = rows
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        notes.append(f"{path.name}: {run['hardware']}; {versions}")
        notes += [f"  not run: {reason}" for reason in dict.fromkeys(entry["reason"] for entry in run["not_run"])]
    return families, notes


def hardware_of(cases):
    return " and ".join(dict.fromkeys(row["hardware"] for rows in cases.values() for row in rows.values()))


def table(cases, metric):
    """One line per implementation and one column per case; None if nothing was recorded."""
    lines = []
    for name in dict.fromkeys(name for rows in cases.values() for name in rows):
        cells = [METRICS[metric](rows[name], rows) if name in rows else None for rows in cases.values()]
        if any(cells):
            lines.append([name, *(cell or "" for cell in cells)])
    if not lines:
        return None
    header = [hardware_of(cases), *(case or metric for case in cases)]
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def plot(families, family, path):
    """Each implementation's time as a multiple of the GEMM floor, in one panel per device."""
    from matplotlib.figure import Figure

    panels = [cases for (_, name), cases in sorted(families.items(), reverse=True) if name == family]
    figure = Figure(figsize=(10, 3.4 * len(panels)), layout="constrained")
    everyone = list(dict.fromkeys(name for cases in panels for rows in cases.values() for name in rows))
    for axes, cases in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        cases = {case: rows for case, rows in cases.items() if GEMM_FLOOR in rows}
        common = [name for name in everyone if 2 * sum(name in rows for rows in cases.values()) > len(cases)]
        names = [name for name in common if name != GEMM_FLOOR]
        for index, name in enumerate(names):
            timed = {slot: rows for slot, rows in enumerate(cases.values()) if name in rows}
            positions = [slot + 0.8 * ((index + 0.5) / len(names) - 0.5) for slot in timed]
            ratios = [rows[name]["seconds"] / rows[GEMM_FLOOR]["seconds"] for rows in timed.values()]
            bars = axes.bar(positions, ratios, 0.8 / len(names), label=name, color=f"C{everyone.index(name)}")
            axes.bar_label(bars, fmt="%.2f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.6, zorder=0)
        axes.set_xticks(range(len(cases)), [case.replace(" x ", " tokens\n", 1).replace(", ", "\n") for case in cases])
        axes.set(title=f"{family}, {hardware_of(cases)}", ylabel="time / GEMM floor")
        axes.tick_params(labelsize=8)
        axes.margins(y=0.25)
        axes.legend(ncols=len(names), fontsize=8, frameon=False, loc="upper right")
    figure.savefig(path, dpi=110)


def refresh(page, families):
    def block(match):
        opening, device, family, metric, closing = match.groups()
        text = table(families.get((device, family), {}), metric)
        return match[0] if text is None else f"{opening}\n{text}\n{closing}"

    page.write_text(BLOCK.sub(block, page.read_text()))
    # A page asks for a plot with an image whose description is a family's name.
    for family, target in re.findall(r"!\[(.+?)\]\((.+?)\)", page.read_text()):
        if any(name == family for _, name in families):
            plot(families, family, page.parent / target)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--write", type=Path, metavar="PAGE")
    arguments = parser.parse_args()
    families, notes = load(arguments.runs)
    if arguments.write:
        refresh(arguments.write, families)
    else:
        for (device, family), cases in families.items():
            for metric in METRICS:
                if text := table(cases, metric):
                    print(f"<!-- {device} | {family} | {metric} -->\n\n{text}\n<!-- end -->\n")
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
