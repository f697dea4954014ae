"""Mathematical equality.

math-verify runs in a process of its own. Its time limits need the main thread, and nothing short of ending a process
stops sympy on every input.
"""

import atexit
import json
import logging
import math
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache

from . import formula_worker
from .quantities import same_number

logger = logging.getLogger(__name__)

MAX_FORMULA_LENGTH = 300

_COMMANDS = {
    "\N{MULTIPLICATION SIGN}": "times",
    "\N{MIDDLE DOT}": "cdot",
    "\N{DOT OPERATOR}": "cdot",
    "\N{UNION}": "cup",
    **{"÷": "div", "π": "pi", "θ": "theta", "∞": "infty", "≤": "le", "≥": "ge", "≠": "ne", "±": "pm"},
}
_TO_LATEX = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        *((sign, rf"\\{name} ") for sign, name in _COMMANDS.items()),
        ("<=", r"\\le "),
        (">=", r"\\ge "),
        (r"\*\*", "^"),
        (r"(?<=[0-9])e(-?[0-9]++)$", r"\\times 10^\1"),
        (r"\^(-?[0-9.]++)", r"^{\1}"),
        (r"(?:√|(?<![a-z\\])sqrt) ?(?:([0-9.]++|[a-z])|\(((?:[^()]|\([^()]*+\))*+)\))", r"\\sqrt{\1\2}"),
        (r"(?<![a-z\\])(pi|sin|cos|tan|log|ln|exp)(?![a-z])", r"\\\1 "),
    )
]
_COMMAND = re.compile(r"\\(?:begin|end)\{[a-z]++\}|\\[a-z]++")
_CHARACTERS = re.compile(r"[-+*/^=<>!|_.,&()\[\]{}\\a-z0-9 ]++")
# sympy would read a word as a product of letters, a range or a date as arithmetic, and "2 3" as one number.
_NOT_MATHEMATICS = re.compile(
    r"[a-z]{3}|\b(?:or|to)\b|^[0-9.]++(?:(?: ?- ?[0-9.]++)++|(?:/[0-9]++){2,})$|(?<![\w^])[0-9]++ [0-9]"
)
_EQUALS = re.compile(r"=|\\(?:equiv|approx|sim|cong)")
_OPERATOR = re.compile(r"[\\+^=<>]|[0-9].*[-*/!()\[\]]|[-*/(\[].*[0-9]")


def same_formula(answer: str, reference: str, decimals: int | None) -> bool | None:
    """Of two texts in lower case. None unless both can be read as mathematics."""
    given, wanted = _as_latex(answer), _as_latex(reference)
    if not (given and wanted and (_OPERATOR.search(given) or _OPERATOR.search(wanted))):
        return None
    if given.replace(" ", "") == wanted.replace(" ", ""):
        return True
    # math-verify would take the last of "2 = 3", or of "x = 2. x = 3".
    if len(_EQUALS.findall(given)) > len(_EQUALS.findall(wanted)):
        return False
    if (reply := _compare(given, wanted)) is None:
        return None
    equal, first, second = reply
    if first is None or second is None or not math.isfinite(first - second):
        return equal
    if decimals is not None:
        return same_number(Fraction(f"{first:.15g}"), Fraction(f"{second:.15g}"), decimals)
    # math-verify's tolerance is absolute, so to it all tiny numbers are equal.
    return equal and math.isclose(first, second, rel_tol=1e-11)


def _as_latex(text: str) -> str | None:
    if len(text) > MAX_FORMULA_LENGTH:
        return None
    for pattern, replacement in _TO_LATEX:
        text = pattern.sub(replacement, text)
    is_formula = _CHARACTERS.fullmatch(text) and not _NOT_MATHEMATICS.search(_COMMAND.sub("#", text))
    return text.strip() if is_formula else None


class _Worker:
    """Starts at the first comparison, and again after one that ended it."""

    def __init__(self) -> None:
        self._is_usable = True
        self.detach()

    def detach(self) -> None:
        """A forked child must not share its parent's pipes or lock."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def compare(self, answer: str, reference: str) -> tuple[bool, float | None, float | None] | None:
        with self._lock:
            reply = ""
            try:
                with suppress(OSError):
                    if (process := self._running()) and process.stdin and process.stdout:
                        print(json.dumps([answer, reference]), file=process.stdin, flush=True)
                        reply = process.stdout.readline()
            finally:
                if not reply:  # also on an interrupt, or the next comparison would get this one's reply
                    self.stop()
            return json.loads(reply or "null")

    def _running(self) -> subprocess.Popen[str] | None:
        if self._is_usable and (self._process is None or self._process.poll() is not None):
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", formula_worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
            )
            last = "it printed nothing"
            for last in map(str.strip, self._process.stdout or ()):
                if last == "ready":
                    return self._process
            self._is_usable = False
            logger.warning("Formulas are compared as text, because math-verify did not start (%s).", last)
            self.stop()
        return self._process

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


_worker = _Worker()
_compare = lru_cache(50_000)(_worker.compare)
atexit.register(_worker.stop)
os.register_at_fork(after_in_child=_worker.detach)
