"""Reads a report as a browser would."""

import base64
import io
from html.parser import HTMLParser

from PIL import Image

from polia.run_folder import samples_folder


class Page(HTMLParser):
    """The elements and the text, as a browser would split them."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.text, self.marked = [], "", []
        self._mark = None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._mark = dict(attributes) if tag == "mark" else None

    def handle_endtag(self, tag):
        self._mark = None

    def handle_data(self, data):
        self.text += data
        if self._mark and "title" in self._mark:
            self.marked.append((data, self._mark["class"], self._mark["title"]))

    def values(self, tag, attribute):
        return [own[attribute] for name, own in self.elements if name == tag and attribute in own]


def full_report(run):
    return Page(samples_folder(run) / "report.html")


def decoded(picture):
    return Image.open(io.BytesIO(base64.b64decode(picture.base64)))
