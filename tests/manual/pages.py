"""The manual's pages, and the blocks of commands and code in them."""

import re
import shlex
from typing import NamedTuple

from folders import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]


class Block(NamedTuple):
    language: str
    file_name: str  # under which the reader is told to save it, if at all
    text: str

    def commands(self):
        """Each one's words after `python`, and the exit code that its comment announces."""
        for line in self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []:
            words = shlex.split(line, comments=True)
            if "python" in words:
                code = re.search(r"# exits with (\d+)", line)
                yield words[words.index("python") + 1 :], int(code[1]) if code else 0


def blocks(page):
    fence = r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```$'
    return [Block(*found) for found in re.findall(fence, page.read_text(), re.MULTILINE | re.DOTALL)]
