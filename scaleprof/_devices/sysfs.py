"""Reads the kernel's small text files, any of which may be missing, refused or half written."""

import os

_LARGEST_FILE_BYTES = 16384
_MOST_DIGITS = 20  # longer numbers than the kernel's 64 bits are garbage


def sysfs_path(relative_path: str) -> str:
    return os.path.join(os.path.abspath(os.environ.get("SCALEPROF_SYSFS") or "/sys"), relative_path)


def procfs_root() -> str:
    return os.path.abspath(os.environ.get("SCALEPROF_PROCFS") or "/proc")


def read_or_raise(path: str) -> str:
    # A third of the cost of open(), which counts at hundreds of reads a second.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _LARGEST_FILE_BYTES).decode(errors="replace").strip()
    finally:
        os.close(descriptor)


def read_text(path: str) -> str | None:
    try:
        return read_or_raise(path) or None
    except OSError:
        return None


def parse_integer(text: str | None) -> int | None:
    return int(text) if text and _is_digits(text.removeprefix("-")) else None


def read_integer(*alternatives: str) -> int | None:
    """The number in the first of the files that answers."""
    for path in alternatives:
        try:
            return parse_integer(read_or_raise(path))
        except OSError:
            continue
    return None


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def numbered_entries(folder: str, prefix: str = "") -> list[int]:
    """The N of each entry that is named prefix + N, in rising order."""
    rests = (name.removeprefix(prefix) for name in list_folder(folder) if name.startswith(prefix))
    return sorted(int(rest) for rest in rests if _is_digits(rest))


def _is_digits(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS
