"""The border between the user's code and libraries."""

import fnmatch
import os
from collections.abc import Iterable

import scaleprof
from scaleprof._file_access import patiently
from scaleprof._generated_paths import is_generated_path

_PACKAGE_FOLDERS = ("/site-packages/", "/dist-packages/")


def is_pseudo_file(file: str) -> bool:
    return not file or (file.startswith("<") and file.endswith(">"))


def absolute_file(file: str, folder: str) -> str:
    path = os.path.join(folder, file)
    try:
        # Dropping "x/.." is wrong where x is a link.
        if "/../" in path:
            return patiently(path, lambda: os.path.realpath(path))
        return os.path.abspath(path)
    except (OSError, ValueError):  # the working folder has gone, or no file can have this name
        return path


class Border:
    """A pattern is a file, a folder, a glob, or a package's name. Exclusion wins."""

    def __init__(
        self, include: Iterable[str] = (), exclude: Iterable[str] = (), script: str | None = None
    ) -> None:
        self._include = {pattern: _globs(pattern) for pattern in include}
        self._matched: set[str] = set()
        self._exclude = [glob for pattern in exclude for glob in _globs(pattern)]
        self._script = script and absolute_file(script, ".")
        folders = {absolute_file(".", "."), os.path.dirname(self._script or "")}
        self._temporary_folder = absolute_file(os.environ.get("TMPDIR") or "/tmp", ".")
        self._project_folders = folders - {"", "/", "/tmp", self._temporary_folder}
        self._standard_libraries: set[str] = set()
        self._library_folders = {*(os.path.join(path, "") for path in scaleprof.__path__)}

    def learn_interpreter(self, standard_library: str, scripts_folder: str) -> None:
        self._standard_libraries.add(os.path.join(os.path.normpath(standard_library), ""))
        self._library_folders.add(os.path.join(os.path.normpath(scripts_folder), ""))

    def is_user_file(self, file: str, is_generated: bool = False) -> bool:
        including = [pattern for pattern, globs in self._include.items() if _matches(file, globs)]
        self._matched.update(including)
        if _matches(file, self._exclude):
            return False
        if file == self._script or including:
            return True
        return not (
            is_generated
            or file.startswith(("<frozen ", *self._standard_libraries, *self._library_folders))
            or any(folder in file for folder in _PACKAGE_FOLDERS)
            or is_generated_path(self._below_project(file))
        )

    def is_standard_library(self, file: str) -> bool:
        is_installed = any(folder in file for folder in _PACKAGE_FOLDERS)
        return not is_installed and file.startswith(("<frozen ", *self._standard_libraries))

    def is_in_project(self, file: str) -> bool:
        """Whether it lies below the working folder or the script's, and in no hidden folder."""
        below = self._below_project(file)
        return below != file and "/." not in below

    def is_scratch(self, file: str) -> bool:
        """Whether it lies in the temporary folder or a hidden one, where people keep no code."""
        return file.startswith(self._temporary_folder + "/") or "/." in self._below_project(file)

    def unmatched_includes(self) -> list[str]:
        return [pattern for pattern in self._include if pattern not in self._matched]

    def library_path(self, file: str) -> str | None:
        """The file as an import sees it, such as "multiprocessing/pool.py"."""
        for folder in _PACKAGE_FOLDERS:
            if folder in file:
                return file.rpartition(folder)[2]
        for folder in self._standard_libraries:
            if file.startswith(folder):
                return file.removeprefix(folder)
        return None

    def _below_project(self, file: str) -> str:
        """A project can itself lie in a cache folder, as under Bazel."""
        inside = (each for each in self._project_folders if file.startswith(each + "/"))
        return file.removeprefix(max(inside, key=len, default=""))


def _matches(file: str, globs: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(file, glob) for glob in globs)


def _globs(pattern: str) -> list[str]:
    literal = _escape(absolute_file(pattern, "."))
    globs = [literal, os.path.join(literal, "*")]
    if any(wildcard in pattern for wildcard in "*?["):
        globs += [pattern, f"*/{pattern}"]
    elif all(part.isidentifier() for part in pattern.split(".")):
        module = pattern.replace(".", "/")
        for root in ("*-packages", "*/lib*/python3.*"):
            globs += [f"{root}/{module}/*", f"{root}/{module}.py"]
    return globs


def _escape(path: str) -> str:
    return "".join(f"[{letter}]" if letter in "*?[" else letter for letter in path)
