"""Arguments that take one path or several."""

import os
from collections.abc import Iterable

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]


def names_in(given: Paths | None) -> list[str]:
    paths = [given] if isinstance(given, (str, os.PathLike)) else given or ()
    return list(dict.fromkeys(os.fspath(path) for path in paths))
