"""A program that compares formulas with math-verify, a line of JSON in and a line out. formulas.py starts it."""

import json
import os
import resource
import signal
import sys
from typing import Any

CPU_SECONDS = 3
MEMORY_BYTES = 2**30


def main() -> None:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    # LaTeX alone, and all of it: the other extraction picks a number out of a text, and hands it to eval.
    repairs = LatexNormalizationConfig(basic_latex=True, malformed_operators=True, units=False, boxed="none")
    latex = [LatexExtractionConfig(boxed_match_priority=-1, normalization_config=repairs)]
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    # From here on, nothing that a library prints may pass for a reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    print("ready", file=replies)
    for line in sys.stdin:
        # The signal ends this process. It counts CPU time, so a busy machine changes no verdict.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        answer, reference = (
            parse(f"$${text}$$", latex, "no_fallback", "first_match", parsing_timeout=None) for text in json.loads(line)
        )
        reply = None
        if answer and reference:
            equal = verify(reference, answer, float_rounding=12, timeout_seconds=None)
            reply = equal, _value(answer[0]), _value(reference[0])
        print(json.dumps(reply), file=replies)


def _value(formula: Any) -> float | None:
    try:
        return float(formula.doit())
    except (TypeError, ValueError, ArithmeticError, AttributeError):
        return None


if __name__ == "__main__":
    main()
