"""Read the numbers back from figures, tables and the files of --out."""

import csv
import json
import re
from dataclasses import dataclass
from html import unescape
from pathlib import Path

import numpy as np
from matplotlib.container import BarContainer

_UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "%": 0.01}
_UNITS |= {"kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "GB/s": 1e9, "TB/s": 1e12}


@dataclass
class Results:
    folder: Path
    terminal: str
    figures: dict

    @property
    def page(self):
        return (self.folder / "report.html").read_text(encoding="utf-8")

    @property
    def finding(self):
        """The answer at the top of the report, and its explanation."""
        return unescape(" ".join(re.findall(r'<p class="(?:finding|why)">(.*?)</p>', self.page)))

    def json(self, name="results.json"):
        return json.loads((self.folder / name).read_text(encoding="utf-8"))

    def csv(self, name):
        with (self.folder / name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def table(self, title):
        """Return the rows, headings first, of the report's first table whose title starts with `title`.

        The title "" finds the first table that has none.
        """
        for heading, body in re.findall(
            r"(?:<h3>([^<]*)</h3>\s*)?<div[^>]*><table>(.*?)</table>", self.page, re.S
        ):
            if unescape(heading).startswith(title) and bool(heading) == bool(title):
                return [
                    [unescape(cell) for cell in re.findall(r"<t[hd]\b[^>]*>(.*?)</t[hd]>", row)]
                    for row in re.findall(r"<tr>(.*?)</tr>", body)
                ]
        raise AssertionError(f"the report has no table {title!r}")

    def columns(self, title, *headings):
        """Return the cells under the given headings, row by row."""
        first, *rows = self.table(title)
        return [[row[first.index(heading)] for heading in headings] for row in rows]


def quantity(text):
    """Return a cell such as "1.5 ms", "12%" or "1,200" as a number, in seconds or bytes if it has a unit."""
    number, unit = re.fullmatch(r"([-+\d.,]+) ?(\S*)", text).groups()
    return float(number.replace(",", "")) * (_UNITS[unit] if unit else 1)


def unit_of(axis_label):
    """Return the size of the unit that a label such as "time (ms)" names."""
    return _UNITS[re.search(r"\((\S+)\)", axis_label)[1]]


def line(axes, label):
    """Return the x and the y values of the line that has this label."""
    [found] = [drawn for drawn in axes.lines if drawn.get_label() == label]
    return np.array(found.get_data(), dtype=float)


def bars(axes):
    """Return each set of bars by its label."""
    return {found.get_label(): found for found in axes.containers if isinstance(found, BarContainer)}


def widths(patches):
    return [patch.get_width() for patch in patches]


def heights(patches):
    return [patch.get_height() for patch in patches]


def texts(artist):
    """Return the texts written inside a panel or a legend."""
    return [text.get_text().strip() for text in artist.texts]


def tick_labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def title(axes):
    return axes.get_title("left")
