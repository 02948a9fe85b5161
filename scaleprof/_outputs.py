"""The files that a profile is saved to: checked beforehand, and replaced atomically."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Callable

from scaleprof._errors import UsageError
from scaleprof._model import Profile
from scaleprof._profile_json import to_json


def _to_html(profile: Profile) -> str:
    from scaleprof._reports.html import render_html  # jinja2 is slow to import

    return render_html(profile)


def _to_text(profile: Profile) -> str:
    from scaleprof._reports.terminal import print_report

    text = io.StringIO()
    print_report(profile, text, width=100)
    return text.getvalue()


_RENDERERS: dict[str, Callable[[Profile], str]] = {
    ".json": to_json,
    ".html": _to_html,
    ".txt": _to_text,
}
PROFILE_FORMATS = (".json", ".html")

# Other tools take these for their own formats, so a profile must not be saved under them.
_FOREIGN_ENDINGS = (".speedscope.json", ".trace.json")


class Output:
    def __init__(self, name: str, formats: tuple[str, ...] = PROFILE_FORMATS) -> None:
        """Raises UsageError unless the file can be written. Leaves an existing one as it is."""
        self.name = name
        self.extension = os.path.splitext(name)[1].lower()
        if self.extension not in formats or name.lower().endswith(_FOREIGN_ENDINGS):
            raise UsageError(
                f"{name!r} names no format that this command writes; "
                f"use a name like {' or '.join('profile' + ending for ending in formats)}"
            )
        try:
            self.path = os.path.realpath(name)  # a link stays a link
            self._check_writable()
        except OSError as error:
            raise UsageError(
                f"cannot write {name} ({error.strerror}); "
                "give -o a file in a folder that exists and that you can write to"
            ) from None

    def save(self, profile: Profile) -> None:
        self.replace_with(_RENDERERS[self.extension](profile).encode())

    def replace_with(self, data: bytes) -> None:
        draft = self._draft_path()
        try:
            with open(draft, "xb") as stream:
                with contextlib.suppress(OSError):
                    os.chmod(draft, stat.S_IMODE(os.stat(self.path).st_mode))
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(draft, self.path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def _check_writable(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(os.stat(self.path).st_mode):
                raise OSError(errno.EINVAL, "it is not an ordinary file")
            if not os.access(self.path, os.W_OK):
                raise OSError(errno.EACCES, "it is read-only")
        draft = self._draft_path()
        with open(draft, "xb"):
            os.unlink(draft)

    def _draft_path(self) -> str:
        return os.path.join(os.path.dirname(self.path), f".scaleprof-{os.urandom(6).hex()}.tmp")
