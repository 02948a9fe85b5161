"""Who may read a file, so that a copy of its text is open to nobody else."""

import contextlib
import os
import stat
import struct
import sys
from collections.abc import Iterable
from typing import NamedTuple

_READ, _SEARCH = 4, 1
_ACL = "system.posix_acl_access"
_ACL_HEADER_BYTES = 4
_ACL_ENTRY = "<HHI"  # tag, permissions and id; see linux/posix_acl_xattr.h


class Restriction(NamedTuple):
    """A file that not everyone may read, or a folder that not everyone may enter."""

    path: str
    group: int | None  # the group that is let in besides the owner


Restrictions = frozenset[Restriction]


def restrictions_of(*files: str) -> Restrictions:
    """Those of the files and of the folders above them. A file in a zip has the archive's."""
    paths = set()
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            path = os.path.realpath(file)
            while path not in paths:
                paths.add(path)
                path = os.path.dirname(path)
    return frozenset(filter(None, map(_restriction, paths)))


def _restriction(path: str) -> Restriction | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    right = _SEARCH if stat.S_ISDIR(status.st_mode) else _READ
    admits_group, admits_others = status.st_mode >> 3 & right, status.st_mode & right
    acl = _acl(path)
    if admits_group and admits_others and all(entry & right for entry in acl):
        return None
    # With an access control list, the group's bits are only a limit on its entries.
    return Restriction(path, status.st_gid if admits_group and not acl else None)


def _acl(file: str | int) -> list[int]:
    """The permissions of each entry of its access control list."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            entries = os.getxattr(file, _ACL)[_ACL_HEADER_BYTES:]
            return [permissions for _, permissions, _ in struct.iter_unpack(_ACL_ENTRY, entries)]
    return []


def not_enforced_at(path: str, restrictions: Iterable[Restriction]) -> Restrictions:
    """A private folder that also holds the copy at `path` protects it as it does the original."""
    return frozenset(each for each in restrictions if not path.startswith(each.path + os.sep))


def limited_mode(mode: int, descriptor: int, restrictions: Restrictions) -> int:
    """For an open file: `mode` without the rights of those whom the restrictions keep out."""
    if not restrictions:
        return mode
    groups = {each.group for each in restrictions}
    admits_group = groups == {os.fstat(descriptor).st_gid} and not _acl(descriptor)
    return mode & (stat.S_IRWXU | stat.S_IRWXG if admits_group else stat.S_IRWXU)
