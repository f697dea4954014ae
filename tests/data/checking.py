"""Rows as training would take them."""

from polia import load_rows
from polia.data.screening import screen


def checked(source, skip_bad=False, **options):
    return list(screen(load_rows(source, **options), lambda *_: None, skip_bad=skip_bad, progress=False)[0])
