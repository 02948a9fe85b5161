"""How a finding's text names a line."""

import os

from scaleprof._landmarks import STAND_INS
from scaleprof._model import Profile


def place_name(profile: Profile, file: str, line: int) -> str:
    """`train.py:88`, with as many folders as it takes to tell the file from its namesakes."""
    if file in STAND_INS:
        return file
    if not line:  # an operator or annotation of a trace
        return file[1:-1] if file.startswith("<") else file
    parts = file.split(os.sep)
    namesakes = {other.file for other in profile.lines if other.file.endswith(os.sep + parts[-1])}
    rivals = [other.split(os.sep) for other in namesakes - {file}]
    length = 2 if parts[-1] in ("__init__.py", "__main__.py") else 1
    while length < len(parts) and any(rival[-length:] == parts[-length:] for rival in rivals):
        length += 1
    return f"{os.sep.join(parts[-length:])}:{line}"
