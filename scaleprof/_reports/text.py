"""Makes text that came from a program or a profile safe to show."""

import unicodedata

# Controls, invisible formatting (bidi overrides among it), lone surrogates and line separators.
_HIDDEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
# Persian, the Indic scripts and emoji are spelled with these, and they reorder nothing.
_JOINERS = "\u200c\u200d"


def printable(text: str) -> str:
    """The text on one line, with each character that could mislead as its Python escape."""
    if text.isprintable():
        return text
    return "".join(_escaped(char) if _is_hidden(char) else char for char in text)


def _is_hidden(char: str) -> bool:
    return unicodedata.category(char) in _HIDDEN_CATEGORIES and char not in _JOINERS


def _escaped(char: str) -> str:
    return char.encode("unicode_escape").decode("ascii")


def encodable(text: str, encoding: str) -> str:
    """Escapes before the layout, since an escape is wider than its character."""
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
