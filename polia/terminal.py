"""Text for a terminal."""

from collections.abc import Sequence


def table(lines: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("   ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths)]).rstrip() for line in lines)


def printable(text: object, limit: int = 60) -> str:
    """On one line, and with nothing that a terminal would act on."""
    line = "".join(character if character.isprintable() else " " for character in str(text))
    return line if len(line) <= limit else f"{line[: limit - 3]}..."
