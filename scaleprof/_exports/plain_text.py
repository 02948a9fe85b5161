"""The terminal report, as a file."""

import io

from scaleprof._model import Profile
from scaleprof._reports.terminal import print_report


def to_text(profile: Profile, top: int | None = None) -> str:
    text = io.StringIO()
    print_report(profile, text, width=100, top=top)
    return text.getvalue()
