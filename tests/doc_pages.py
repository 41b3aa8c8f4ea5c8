"""The code blocks of a Markdown page."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
FENCE = re.compile(r'^ *```(\w*)(?: title="(.+?)")?\n(.*?)^ *```$', re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    title: str
    text: str

    @property
    def commands(self):
        lines = re.sub(r"\\\n\s*", "", self.text).splitlines()
        if self.language == "console":
            return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
        return [line for line in lines if self.language == "bash" and line and not line.startswith("#")]


def blocks(page):
    found = FENCE.findall((ROOT / page).read_text(encoding="utf-8"))
    return [Block(language, title, textwrap.dedent(text)) for language, title, text in found]
