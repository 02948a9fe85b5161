"""Keeps other threads from forking while the API imports.

A child would inherit the lock of a half-imported module, and hang when it imports that itself.
"""

import _thread
import os
from _functools import partial  # type: ignore[import-not-found]  # built in, so it loads at once

_LONGEST_WAIT_S = 10  # the forking thread may hold something that the import needs

no_fork = _thread.RLock()

if hasattr(os, "register_at_fork"):
    # These are written in C, since a hook in Python would swallow a Ctrl-C.
    os.register_at_fork(
        before=partial(no_fork.acquire, timeout=_LONGEST_WAIT_S),
        after_in_parent=no_fork.release,
        after_in_child=no_fork.release,
    )
