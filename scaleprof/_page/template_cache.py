"""Keeps compiled templates in the user's cache folder: to compile takes longer than to fill."""

import contextlib
import os
import stat
import sys

import jinja2
from jinja2.bccache import Bucket

from scaleprof import __version__

_PREFIX = "template-"
_MOST_FILES = 100  # each installation and version has up to 17 of its own


class _OptionalCache(jinja2.FileSystemBytecodeCache):
    """A damaged file or a full disk costs only the time to compile."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with contextlib.suppress(Exception):
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with contextlib.suppress(OSError):
            super().dump_bytecode(bucket)
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        with os.scandir(self.directory) as entries:
            files = [entry for entry in entries if entry.name.startswith(_PREFIX)]
        if len(files) > _MOST_FILES:
            files.sort(key=lambda file: file.stat().st_mtime_ns)
            for file in files[:-_MOST_FILES]:
                os.unlink(file)


def template_cache() -> jinja2.BytecodeCache | None:
    """None unless the folder is this user's alone, since what it holds is run."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.name != "posix" or not os.path.isabs(home):
        return None
    try:
        for folder in (home, os.path.join(home, "scaleprof")):
            # Under sudo the home may be another user's, and must get no folder of root's.
            if not os.path.isdir(folder) and _is_own(os.path.dirname(folder)):
                os.mkdir(folder, 0o700)
        if not (_is_own(home) and _is_own(folder)):
            return None
    except OSError:
        return None
    # Jinja itself checks the template's text and Python's version.
    versions = f"{__version__}-jinja{jinja2.__version__}-{sys.implementation.cache_tag}"
    return _OptionalCache(folder, f"{_PREFIX}%s-{versions}")


def _is_own(folder: str) -> bool:
    status = os.stat(folder)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
