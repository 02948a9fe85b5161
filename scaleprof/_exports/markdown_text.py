"""Text that stays text in GitHub's Markdown.

Escapes do not stop its links, mentions, issue references or emoji, which it finds in the
rendered text. A code span stops all of them.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from scaleprof._reports.labels import shortened
from scaleprof._reports.text import printable

LONGEST_NAME = 60

# Seven digits in a row could name a commit, and `GH-1` an issue.
_WORD = r"[A-Za-z]+(?:[-/][A-Za-z]+)*(?:'s)?"
_NUMBER = r"\d{1,6}(?:[-.,]\d{1,6})*[%x]?"
_PLAIN = re.compile(rf"\(?(?:{_WORD}|{_NUMBER})\)?[,.:;]?", re.ASCII)
_LIST_MARKER = re.compile(r"\d+[.)]")


def code(text: str) -> str:
    """A code span that shows exactly the text, on one line."""
    text = printable(text)
    if not text.strip():
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if text[0] in "` " or text[-1] in "` " else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def short_code(text: str | None) -> str:
    return code(shortened(text or "", LONGEST_NAME))


def prose(text: str) -> str:
    """A sentence, with all but its plain words and numbers as code."""
    words = printable(text).split()
    are_plain = [bool(_PLAIN.fullmatch(word)) for word in words]
    if words and _LIST_MARKER.fullmatch(words[0]):
        are_plain[0] = False
    parts = []
    for is_plain, run in groupby(zip(are_plain, words, strict=True), key=lambda pair: pair[0]):
        part = " ".join(word for _, word in run)
        if not is_plain:
            end = part[-1] if part[-1] in ",.;" and part[-2:-1].strip() else ""
            part = code(part.removesuffix(end)) + end
        parts.append(part)
    return " ".join(parts)


def table(columns: Sequence[tuple[str, Iterable[str]]], text_columns: int) -> str:
    """Of headings and cells that are Markdown already. Figures follow the text, aligned right."""
    rule = ["---" if index < text_columns else "--:" for index in range(len(columns))]
    rows = [
        [name for name, _ in columns],
        rule,
        *zip(*(cells for _, cells in columns), strict=True),
    ]
    # A bar ends a cell even inside a code span.
    escaped = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in escaped)
