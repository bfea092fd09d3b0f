"""Finds the answer in a reply. Each function returns None if there is none."""

import re
from decimal import Decimal

from radixlm.tools.reports import import_extra

# Digits of any script. A minus after a digit or a bracket is a subtraction or a range.
NUMBER = re.compile(r"(?:(?<![\d)])-)?\$?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")
GROUPING = re.compile(r"(?<=\d)[. \u00a0\u202f](?=\d{3}(?!\d))")  # as in 1.000 and 1 000
LABEL = re.compile(r"answer\**\s*(?:[:\uff1a]|is\b:?)\**", re.IGNORECASE)
LETTER = re.compile(r"(?:[\s*$({\[]|\\boxed|\\text)*([A-J])(?![\w'])")
CODE = re.compile(r"```[\w+]*[ \t]*\n(.*?)(?:```|\Z)", re.DOTALL)


def last_number(text: str) -> str | None:
    """The last number in a text, normalised: 1,250.50 becomes 1250.5."""
    numbers = NUMBER.findall(text)
    return format(Decimal(re.sub("[$,]", "", numbers[-1])).normalize(), "f") if numbers else None


def marked_number(text: str) -> str | None:
    """The number after GSM8K's `####`."""
    found = NUMBER.match(text.partition("####")[2].lstrip())
    return last_number(found[0]) if found else None


def whole_number(text: str) -> str | None:
    """The last number, whose thousands may be grouped with dots or spaces as other languages do."""
    return last_number(GROUPING.sub("", labelled(text) or text))


def labelled(text: str) -> str | None:
    """The line that follows the last `Answer:`."""
    _, *afters = LABEL.split(text)
    return afters[-1].strip().partition("\n")[0].strip(" *").removesuffix(".") or None if afters else None


def letter(text: str) -> str | None:
    """The last choice letter that is labelled or boxed, or else a lone letter at the start of the reply."""
    for after in reversed(re.split(rf"{LABEL.pattern}|\\boxed", text, flags=re.IGNORECASE)[1:]):
        if found := LETTER.match(after):
            return found[1]
    found = re.match(rf"{LETTER.pattern}(?:[.):*]|\s*$)", text)
    return found[1] if found else None


def formula(text: str) -> str | None:
    """The content of the last \\boxed{}, or else the labelled answer."""
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()].strip() or None
    return labelled(text)


def is_same_formula(found: str, expected: str) -> bool:
    """Equal in value, such as 0.5 and \\frac{1}{2}. For the main thread only: its time limit is a signal."""
    library = import_extra("math_verify", "marking MATH")
    forms = [library.LatexExtractionConfig()]
    left, right = (library.parse(f"\\boxed{{{text.strip('$')}}}", forms) for text in (expected, found))
    return found == expected or bool(library.verify(left, right))


def code(text: str) -> str | None:
    """The first block that defines a function, or else the first block, or else all."""
    blocks = CODE.findall(text) or [text]
    found: str = next((block for block in blocks if re.search(r"^def ", block, re.MULTILINE)), blocks[0])
    return found if found.strip() else None
