"""The script of a vendor's helper process: `python -I -S helper_main.py OWNER BACKEND PATH...`.

It leaves the job's session and imports the scaleprof that it is a part of, wherever that lies.
The owner's import path comes last, and is there for NVIDIA's bindings.
"""

import os
import sys

if __name__ == "__main__":
    os.setsid()
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    import scaleprof  # noqa: F401

    sys.path[-1:] = sys.argv[3:]
    from scaleprof._devices.reader import serve

    serve(int(sys.argv[1]), sys.argv[2])
