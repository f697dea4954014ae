"""Splits an answer into an amount and its unit, and reads plain numbers exactly."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from .wording import DIGITS, HEDGES, SCALES, in_digits, words

_SPELLINGS = (
    "% percent,° degree deg,°c celsius,°f fahrenheit,$ dollar usd,€ euro,£,¥,¢ cent,rad radian,unit,"
    "mm millimeter millimetre,cm centimeter centimetre,dm,m meter metre,km kilometer kilometre,"
    "inch inches,ft foot feet,yd yard,mi mile,mg milligram,g gram,kg kilogram,lb pound,oz ounce,"
    "ml milliliter millilitre,l liter litre,s sec second,min minute,h hr hour,day,week,month,year,"
    "m/s,km/h,mph,hz,n newton,j joule,v volt,w watt"
)
_UNITS = {name: spellings.split()[0] for spellings in _SPELLINGS.split(",") for name in spellings.split()}
_UNITS |= {f"{name}s": unit for name, unit in _UNITS.items() if len(name) > 1 and name.isalpha()}
_POWERS = {"square": "2", "sq": "2", "cubic": "3"}
# A lone letter is a unit only after a space: 2m may be twice m.
_UNIT = "|".join(
    ("(?<= )" if len(name) == 1 else "(?<![a-z\\\\])") * name[0].isalpha() + re.escape(name) for name in _UNITS
)
_CLOSING_UNIT = re.compile(rf"(?:\b({'|'.join(_POWERS)}) |degrees? )?({_UNIT})(?:\^\{{?([23])\}}?)?$")
# Only an amount with no variable has a unit: the h of "r^2 h" is no hour.
_CONSTANT = re.compile(rf"(?:[^a-z]|frac|sqrt|pi|times|cdot|minus|negative|e(?=[-+0-9])|{'|'.join(SCALES)})++")
_CURRENCY = re.compile(r"(-?)([$€£¥]) ?(.+)")
_COUNT = re.compile(rf"(-?{DIGITS}) ((?:[^\W\d_]{{3}})(?:[^\W\d_]|[ '-])*+)")
_LEAD_IN = re.compile(r"^(?:there (?:is|are) )?(?:about |approximately |(?:≈|\\approx) ?)?")
# After a number, each of these makes it another number or only one of several.
_NOT_NOUNS = HEDGES | {*SCALES, "hundred", "dozen", "half", "halves", "third", "quarter", "fourth", "fifth", "sixth"}
_NOT_NOUNS |= {"seventh", "eighth", "ninth", "tenth", "trillion", "squared", "cubed", "factorial", "root", "sqrt"}
_NOT_NOUNS |= {"and", "but", "plus", "minus", "more", "less", "fewer", "least", "most", "than", "ish", "yes", "no"}

_DECIMAL = re.compile(rf"({DIGITS}(?:e[-+]?[0-9]{{1,3}})?)(?: ({'|'.join(SCALES)}))?")
_FRACTION = re.compile(r"(?:([0-9]++) ?)??(?:([0-9]++) ?/ ?([0-9]++)|\\frac\{([0-9]++)\}\{([0-9]++)\})")
_SIGN = re.compile(r"(- ?|minus |negative )|\+?")


class Quantity(NamedTuple):
    amount: str  # all of the text, if it has no unit
    unit: str = ""
    noun: str = ""  # what is counted, where that is not a known unit


def read_quantity(text: str) -> Quantity:
    text = _LEAD_IN.sub("", in_digits(text))
    if money := _CURRENCY.fullmatch(text):
        return Quantity(money[1] + money[3], money[2])
    if (unit := _CLOSING_UNIT.search(text)) and _CONSTANT.fullmatch(amount := text[: unit.start()].strip()):
        return Quantity(amount, _UNITS[unit[2]] + (unit[3] or _POWERS.get(unit[1], "")))
    if count := _COUNT.fullmatch(text):
        nouns = words(count[2])
        if not any(word in _NOT_NOUNS or singular(word) in _NOT_NOUNS for word in nouns):
            return Quantity(count[1], noun=" ".join(map(singular, nouns)))
    return Quantity(text)


def singular(word: object) -> str:
    return str(word).removesuffix("s")


def read_number(amount: str) -> Fraction | None:
    """The value of a decimal, a fraction or a mixed number."""
    amount = amount[1:-1] if amount[:1] + amount[-1:] in ("()", "[]", "''") else amount
    digits = _SIGN.sub("", amount, count=1)
    sign = -1 if amount.startswith(("-", "minus ", "negative ")) else 1
    if decimal := _DECIMAL.fullmatch(digits):
        return sign * Fraction(decimal[1].replace(",", "")) * SCALES.get(decimal[2], 1)
    if (parts := _FRACTION.fullmatch(digits)) and (denominator := int(parts[3] or parts[5])):
        return sign * (int(parts[1] or 0) + Fraction(int(parts[2] or parts[4]), denominator))
    return Fraction(0) if amount == "none" else None


def same_number(first: Fraction, second: Fraction, decimals: int | None) -> bool:
    return first == second if decimals is None else _rounded(first, decimals) == _rounded(second, decimals)


def _rounded(value: Fraction, decimals: int) -> int:
    """In units of the last place. A half goes away from zero, as people round."""
    return math.floor(abs(value) * Fraction(10) ** decimals + Fraction(1, 2)) * (-1 if value < 0 else 1)
