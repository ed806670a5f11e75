"""Running an audit as a user does, and reading what it wrote."""

from html.parser import HTMLParser

import pytest

from flwr_vfl.cli import main

HOSTILE = "<script>alert(1)</script>$x_$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def audit(*arguments):
    with pytest.raises(SystemExit) as exit_:
        main(["audit", *map(str, arguments)])
    return exit_.value.code


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
