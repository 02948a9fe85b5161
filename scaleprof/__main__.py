"""The entry point of ``python -m scaleprof``."""

import os
import sys

if __name__ == "__main__":
    # -m puts the working folder first, where a user's json.py or rich.py would replace ours.
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        try:
            if sys.path[0] == os.getcwd():
                del sys.path[0]
        except OSError:
            pass

    from scaleprof._cli import main

    sys.exit(main())
