"""Splits an answer into an amount and its unit, and reads plain numbers exactly."""

import math
import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from .wording import DIGITS, HEDGES, SCALES, in_digits, words

_SPELLINGS = (
    "% percent,° degree deg 度,°c celsius,°f fahrenheit,$ dollar usd,€ euro,£,¥ 元 yuan yen,₹ rupee,¢ cent,"
    "mm millimeter millimetre 毫米,cm centimeter centimetre 厘米,dm,m meter metre 米,km kilometer kilometre 千米,"
    "inch inches \N{PRIME}\N{PRIME},ft foot feet \N{PRIME},yd yard,mi mile,"
    "mg milligram,g gram,kg kilogram,lb pound,oz ounce,"
    "ml milliliter millilitre,l liter litre,s sec second,min minute,h hr hour,day,week,month,year,"
    "m/s,km/h,mph,hz,n newton,j joule,v volt,w watt,ω ohm,hp horsepower,rad radian,unit"
)
UNITS = {name: spellings.split()[0] for spellings in _SPELLINGS.split(",") for name in spellings.split()}
UNITS |= {f"{name}s": unit for name, unit in UNITS.items() if len(name) > 1 and name.isalpha()}
_POWERS = {"square": "2", "sq": "2", "cubic": "3"}
# A lone letter is a unit only after a space: 2m may be twice m.
_UNIT = "|".join(
    ("(?<= )" if len(name) == 1 else "(?<![a-z\\\\])") * name[0].islower() + re.escape(name) for name in UNITS
)
_CLOSING_UNIT = re.compile(rf"(?:\b({'|'.join(_POWERS)}) |degrees? )?({_UNIT})(?:\^\{{?([23])\}}?)?$")
# Only an amount with no variable has a unit: the h of "r^2 h" is no hour.
_CONSTANT = re.compile(rf"(?:[^a-z]|frac|sqrt|pi|times|cdot|minus|negative|e(?=[-+0-9])|{'|'.join(SCALES)})++")
_SIGN_AND_AMOUNT = re.compile(r"(-?)(\W) ?(.+)")
_MEASURE_WORD = re.compile("(?<=[0-9]) ?[个只条张本]$")  # Chinese puts one after any count
# Symbols that another differs from only in case.
_SYMBOL = "[pnμmckMGTP]?(?:[mgsAKNJWVCFΩSTHL]|Hz|Pa|eV|Wh|Ah|Nm|mol)|[kKMGT]?[bB](?:ps)?|[pnμm]?M|[μmc]?l|[thG]|[cC]al"
_UNIT_PLACE = re.compile(r"(?:(?<=[0-9}/])|(?<=[a-z] )) ?([^\W\d_]{1,4})\b")
_COUNT = re.compile(rf"(-?{DIGITS}) ((?:[^\W\d_]{{3}}|in (?=total|all|the|each))(?:[^\W\d_]|[ '-])*+)")
_LEAD_IN = re.compile(r"^(?:there (?:is|are) )?(?:about |approximately |(?:≈|\\approx) ?|#)?")
# After a number, each of these makes it another number or only one of several.
_NOT_NOUNS = HEDGES | {*SCALES, "hundred", "dozen", "half", "halves", "third", "quarter", "fourth", "fifth", "sixth"}
_NOT_NOUNS |= {"seventh", "eighth", "ninth", "tenth", "squared", "cubed", "factorial", "root", "sqrt"}
_NOT_NOUNS |= {"and", "but", "plus", "minus", "more", "less", "fewer", "least", "most", "than", "ish", "yes", "no"}
_NOT_NOUNS |= {"ten", "couple", "score", "gross", "grand", "lac", "myriad", "mil", "mln", "bln", "negative"}
_FRACTION_OR_SCALE = re.compile(r".*(?:illi(?:on|ard)|(?:teen|ie|dred|sand|lion)th)|eleventh|twelfth")

_DECIMAL = re.compile(rf"({DIGITS}(?:e[-+]?[0-9]{{1,3}})?)(?: ({'|'.join(SCALES)}))?")
_FRACTION = re.compile(r"(?:([0-9]++) ?)??(?:([0-9]++) ?/ ?([0-9]++)|\\frac\{([0-9]++)\}\{([0-9]++)\})")
_SIGN = re.compile(r"(- ?|minus |negative )|\+?")


class Quantity(NamedTuple):
    amount: str  # all of the text, if it has no unit
    unit: str = ""
    noun: str = ""  # what is counted, where that is not a known unit


def read_quantity(text: str) -> Quantity:
    text = _MEASURE_WORD.sub("", _LEAD_IN.sub("", in_digits(text)))
    if (money := _SIGN_AND_AMOUNT.fullmatch(text)) and unicodedata.category(money[2]) == "Sc":
        return Quantity(money[1] + money[3], money[2])
    if (unit := _CLOSING_UNIT.search(text)) and _CONSTANT.fullmatch(amount := text[: unit.start()].strip()):
        return Quantity(amount, UNITS[unit[2]] + (unit[3] or _POWERS.get(unit[1], "")))
    if (count := _COUNT.fullmatch(text)) and not any(map(_changes_number, nouns := [*map(str, words(count[2]))])):
        return Quantity(count[1], noun=" ".join(nouns))
    return Quantity(text)


def _changes_number(word: str) -> bool:
    return bool({word, word.removesuffix("s")} & _NOT_NOUNS or _FRACTION_OR_SCALE.fullmatch(word.removesuffix("s")))


def is_symbol(word: str) -> bool:
    return bool(re.fullmatch(_SYMBOL, word, re.IGNORECASE))


def units_differ_in_case(answer: str, reference: str) -> bool:
    """As mW and MW do. KG is no unit of its own, so it is kg; mw is not enough to say mega."""
    if not re.search("[0-9]", reference):
        return False
    given, wanted = ({*_UNIT_PLACE.findall(text)} for text in (answer, reference))
    return any(
        re.fullmatch(_SYMBOL, theirs) and (re.fullmatch(_SYMBOL, ours) or ours[0] + theirs[0] == "mM")
        for ours in given
        for theirs in wanted - given
        if ours.casefold() == theirs.casefold()
        and ours.replace("l", "L") != theirs.replace("l", "L")  # both are litres
        and ours.upper() not in ("ML", "G")  # as labels print ml and g
    )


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
