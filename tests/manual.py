"""The manual as data: its pages, their code blocks, and the commands in those."""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
SHELLS = ("sh", "bash")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]  # without the variables that are set before them

    @property
    def arguments(self):
        """What it gives to radixlm's parser, or None if it is another program."""
        match self.words:
            case ("radixlm", *rest) | ("python", "-m", "radixlm", *rest):
                return rest
            case ("python", "-m", "radixlm.launch_server", *rest):
                return ["serve", *rest]
            case ("torchrun", *rest) if "radixlm" in rest:
                return rest[rest.index("radixlm") + 1 :]
            case ("docker", "run", *rest) if "radixlm" in rest:
                return ["serve", *rest[rest.index("radixlm") + 1 :]]
        return None

    def __str__(self):
        return shlex.join(self.words)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    place: str

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.language in SHELLS else []
        found = []
        for line in lines:
            for is_joint, words in groupby(
                shlex.split(line, comments=True), lambda word: word in ("&&", "|", ";", "&")
            ):
                words = list(words)
                while words and re.match(r"[A-Z_]+=", words[0]):
                    del words[0]
                if words and not is_joint:
                    found.append(Command(tuple(words)))
        return found


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.relative_to(ROOT).as_posix()
        self.text = path.read_text(encoding="utf-8")
        tokens = MarkdownIt("commonmark").enable("table").parse(self.text)
        inline = [child for token in tokens for child in token.children or ()]
        self.blocks = [
            Block(token.info, token.content, f"{self.name}:{token.map[0] + 1}")
            for token in tokens
            if token.type in ("fence", "code_block")
        ]
        self.spans = [token.content for token in inline if token.type == "code_inline"]
        self.links = [link for token in inline if (link := token.attrs.get("href") or token.attrs.get("src"))]
        headings = [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]
        self.anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    def rows(self, heading=None):
        """The cells of its tables' rows, or of those under one heading."""
        text = self.text.partition(f"# {heading}\n")[2].partition("\n#")[0] if heading else self.text
        return [re.split(r" ?(?<!\\)\| ?", line)[1:-1] for line in text.splitlines() if line.startswith("| ")]


PAGES = {
    page.name: page
    for page in map(Page, [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))])
}
