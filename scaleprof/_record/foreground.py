"""Keeps the terminal with a program that makes a process group of its own.

A shell's job already leads its group, so `os.setpgrp()` does nothing. Under the launcher the same
call leaves the foreground, and the next read from the terminal would stop the program.
"""

import os
import signal


def pass_foreground(holder: int, receiver: int) -> bool:
    """Returns whether the group `holder` had the terminal and `receiver` has it now."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) != holder:
                return False
            os.tcsetpgrp(terminal.fileno(), receiver)
            return True
    except OSError:
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
