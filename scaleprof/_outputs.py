"""The files that a profile is saved to: checked beforehand, and replaced atomically."""

import contextlib
import errno
import functools
import os
import stat
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO

from scaleprof._errors import UsageError
from scaleprof._exports import PROFILE_FORMATS, WHOLE_PROFILE_FORMATS, render, split_ending
from scaleprof._output_claims import Claim
from scaleprof._output_names import filled_in, kept_apart, private_name
from scaleprof._permissions import Restrictions, limited_mode, not_enforced_at, restrictions_of

if (
    TYPE_CHECKING
):  # the Python API checks its outputs in the program, where the model is slow to load
    from scaleprof._model import Profile

DEFAULT_OUTPUTS = ("scaleprof.json", "scaleprof.html")


class Output:
    def __init__(
        self,
        name: str,
        formats: tuple[str, ...] = PROFILE_FORMATS,
        *,
        is_recording: bool = True,
        restrictions: Restrictions = frozenset(),
    ) -> None:
        """Raises UsageError unless the file can be written. Leaves an existing one as it is.

        A recording may be one of several at once, so it keeps clear of the others' files.
        `restrictions` are those of the profiles or traces that the file is made from.
        """
        self._restrictions = restrictions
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
            self._new_file_mode = self._probe()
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

    def save(self, profile: "Profile", top: int | None = None) -> None:
        self.replace_with(render(profile, self.extension, top), restrictions=profile.restrictions)

    def replace_with(
        self, data: bytes, *, restrictions: Restrictions = frozenset(), will_grow: bool = False
    ) -> None:
        """`restrictions` are those of the source files whose text the data holds."""
        restrictions |= self._restrictions | restrictions_of(self.path)
        restrictions = not_enforced_at(self.path, restrictions)
        # Whoever opens a file while it is still empty can read what is written later.
        first_mode = 0o600 if restrictions else 0o666

        def fill(stream: BinaryIO) -> None:
            with contextlib.suppress(OSError, AttributeError):  # not every file system has modes
                self._set_permissions(stream.fileno(), restrictions)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())

        draft = self._draft_path()
        try:
            if not _write_unnamed_first(draft, first_mode, fill):
                with open(draft, "xb", opener=functools.partial(os.open, mode=first_mode)) as file:
                    fill(file)
            self._put_in_place(draft, data, will_grow)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def _set_permissions(self, descriptor: int, restrictions: Restrictions) -> None:
        """Those of the file that is replaced, or of any new one, as far as they are allowed."""
        try:
            replaced = os.stat(self.path)
        except FileNotFoundError:
            if restrictions:
                os.fchmod(descriptor, limited_mode(self._new_file_mode, descriptor, restrictions))
            return
        with contextlib.suppress(OSError):  # only to a group of this user's
            os.fchown(descriptor, -1, replaced.st_gid)
        os.fchmod(
            descriptor, limited_mode(stat.S_IMODE(replaced.st_mode), descriptor, restrictions)
        )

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

    def _probe(self) -> int:
        """Raises OSError unless it can be written. Returns the mode that a new file gets here."""
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(os.stat(self.path).st_mode):
                raise OSError(errno.EINVAL, "it is not an ordinary file")
            if not os.access(self.path, os.W_OK):
                raise OSError(errno.EACCES, "it is read-only")
        draft = self._draft_path()
        with open(draft, "xb") as stream:
            mode = stat.S_IMODE(os.fstat(stream.fileno()).st_mode)
            os.unlink(draft)
        return mode

    def _draft_path(self) -> str:
        return os.path.join(os.path.dirname(self.path), f".scaleprof-{os.urandom(6).hex()}.tmp")


def _write_unnamed_first(draft: str, mode: int, fill: Callable[[BinaryIO], None]) -> bool:
    """So that a SIGKILL leaves no half-written file. False where the system cannot."""
    try:
        descriptor = os.open(os.path.dirname(draft), os.O_TMPFILE | os.O_WRONLY, mode)
    except (OSError, AttributeError):
        return False
    with open(descriptor, "wb") as stream:
        fill(stream)
        try:  # any src_dir_fd makes Python follow the link
            os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        except OSError:
            return False
    return True
