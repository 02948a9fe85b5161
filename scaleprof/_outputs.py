"""The files that a profile is saved to: checked beforehand, and replaced atomically."""

import contextlib
import errno
import os
import stat
import sys
from typing import BinaryIO

from scaleprof._errors import UsageError
from scaleprof._exports import PROFILE_FORMATS, WHOLE_PROFILE_FORMATS, render, split_ending
from scaleprof._model import Profile
from scaleprof._output_claims import Claim
from scaleprof._output_names import filled_in, kept_apart, private_name

DEFAULT_OUTPUTS = ("scaleprof.json", "scaleprof.html")


class Output:
    def __init__(
        self, name: str, formats: tuple[str, ...] = PROFILE_FORMATS, *, is_recording: bool = True
    ) -> None:
        """Raises UsageError unless the file can be written. Leaves an existing one as it is.

        A recording may be one of several at once, so it keeps clear of the others' files.
        """
        self.extension = split_ending(name)[1].lower()
        if self.extension not in formats:
            others = f", or end it in {', '.join(formats[1:])}" if formats[1:] else ""
            raise UsageError(
                f"{name!r} names no format that this command writes; "
                f"use a name like profile{formats[0]}{others}"
            )
        pattern = kept_apart(name, os.environ, sys.argv) if is_recording else name
        self.name = filled_in(pattern, os.environ, sys.argv)
        try:
            if os.path.dirname(self.name) != os.path.dirname(name):  # nobody could have made it
                os.makedirs(os.path.dirname(self.name), exist_ok=True)
            self.path = os.path.realpath(self.name)  # a link stays a link
            self._check_writable()
        except OSError as error:
            raise UsageError(
                f"cannot write {self.name} ({error.strerror}); "
                "name a file in a folder that exists and that you can write to"
            ) from None
        self._claim = Claim(self.path) if is_recording else None

    @property
    def is_whole_profile(self) -> bool:
        """Whether the file can be loaded again, so that no choice of a report may narrow it."""
        return self.extension in WHOLE_PROFILE_FORMATS

    def save(self, profile: Profile, top: int | None = None) -> None:
        self.replace_with(render(profile, self.extension, top))

    def replace_with(self, data: bytes, *, will_grow: bool = False) -> None:
        draft = self._draft_path()
        try:
            if not self._write_unnamed_first(draft, data):
                with open(draft, "xb") as stream:
                    self._fill(stream, data)
            self._put_in_place(draft, data, will_grow)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def _write_unnamed_first(self, draft: str, data: bytes) -> bool:
        """So that a SIGKILL leaves no half-written file. False where the system cannot."""
        try:
            descriptor = os.open(os.path.dirname(draft), os.O_TMPFILE | os.O_WRONLY, 0o666)
        except (OSError, AttributeError):
            return False
        with open(descriptor, "wb") as stream:
            self._fill(stream, data)
            try:  # any src_dir_fd makes Python follow the link
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
            except OSError:
                return False
        return True

    def _fill(self, stream: BinaryIO, data: bytes) -> None:
        with contextlib.suppress(OSError, AttributeError):
            os.fchmod(stream.fileno(), stat.S_IMODE(os.stat(self.path).st_mode))
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())

    def _put_in_place(self, draft: str, data: bytes, will_grow: bool) -> None:
        if self._claim:
            with self._claim.turn() as is_ours:
                if is_ours:
                    os.replace(draft, self.path)
                    self._claim.note_written(data)
                    if will_grow:
                        self._claim.hold()
                    return
            is_link = os.path.basename(self.name) != os.path.basename(self.path)
            self.path = private_name(self.path)
            self.name, self._claim = self.path if is_link else private_name(self.name), None
        os.replace(draft, self.path)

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
