"""Sets evaluation's verdicts against those of MathVista's own scorer: `python -m bench.mathvista_answers FILE`.

Each line of FILE is a JSON object: `question`, `reference`, `decimals`, `response`, and the verdict as `official`.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from polia.evaluation.predictions import score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("responses", type=Path)
    parser.add_argument("--show", action="store_true", help="print each response on which the two disagree")
    options = parser.parse_args()
    totals, accepted = Counter[bool](), Counter[bool]()
    with options.responses.open(encoding="utf-8") as lines:
        for number, row in enumerate(map(json.loads, lines), 1):
            ours = score(row, {"output": row["response"], "tokens": 0, "truncated": False}, thinking=False)
            totals[row["official"]] += 1
            accepted[row["official"]] += int(ours["accuracy"])
            if options.show and ours["accuracy"] != row["official"]:
                print(f"Line {number}, official {row['official']}: {ours['answer']!r:.100} for {row['reference']!r}")
    for verdict, verb in ((True, "accepts"), (False, "rejects")):
        print(f"Accepted {accepted[verdict]} of the {totals[verdict]} that the official scorer {verb}.")


if __name__ == "__main__":
    main()
