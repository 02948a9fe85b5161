"""How scaleprof speaks to the user."""

import contextlib
import sys

from scaleprof._masking.text import mask_text
from scaleprof._reports.text import printable

# Warnings that hold one of these tell of a loss, which is an error even under --quiet.
FAILED_WITH, STOPPED_AFTER = "scaleprof failed with", "Recording stopped after"


def tell(message: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(f"scaleprof: {printable(mask_text(message))}", file=sys.stderr, flush=True)
