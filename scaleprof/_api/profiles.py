"""A finished profile, as the Python API hands it out."""

import dataclasses
import html
import io
import os
import sys
from typing import TextIO

from scaleprof import _model
from scaleprof._api.paths import Path
from scaleprof._errors import UsageError
from scaleprof._permissions import Restrictions, restrictions_of

# With no allow-same-origin, the page can reach neither the notebook nor its server.
_FRAME = (
    '<div><iframe sandbox="allow-scripts" title="scaleprof profile" srcdoc="{}" '
    'style="width:100%;height:720px;border:1px solid #8884;resize:vertical"></iframe></div>'
)


class Profile(_model.Profile):
    """Its attributes are the keys of the profile's JSON. A notebook shows it as the page."""

    __slots__ = ("_file_restrictions",)  # of the file that it was loaded from
    _file_restrictions: Restrictions

    def save(self, path: Path, *, source: bool = True) -> None:
        """The name's ending picks the format, as with `-o`. Raises UsageError if it cannot."""
        from scaleprof._outputs import Output
        from scaleprof._reports.no_source import without_source

        restrictions: Restrictions = getattr(self, "_file_restrictions", frozenset())
        output = Output(os.fspath(path), is_recording=False, restrictions=restrictions)
        try:
            output.save(self if source else without_source(self))
        except OSError as error:
            raise UsageError(
                f"could not write {output.name} ({error.strerror}); save the profile elsewhere"
            ) from error

    def show(self, file: TextIO | None = None, *, top: int | None = None) -> None:
        """Prints the terminal's tables, by default on stderr. `top` is as `--top`."""
        from scaleprof._reports.terminal import print_report

        if top is not None and not (isinstance(top, int) and top >= 1):
            raise UsageError(f"top={top!r} is not a whole number, 1 or more")
        print_report(self, file or sys.stderr, top=top, way_to_more="Profile.show(top=N)")

    def __repr__(self) -> str:
        elapsed = "" if self.elapsed_s is None else f" over {self.elapsed_s:.2f} s"
        return f"<scaleprof.Profile of {len(self.lines)} lines{elapsed}>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        from scaleprof._page.render import render_html

        tables = io.StringIO()
        self.show(tables)
        page = _FRAME.format(html.escape(render_html(self)))
        return {"text/plain": tables.getvalue(), "text/html": page}


def public(profile: _model.Profile) -> Profile:
    return Profile(**{f.name: getattr(profile, f.name) for f in dataclasses.fields(profile)})


def empty_profile(reason: str, exit_code: int | None) -> Profile:
    from scaleprof._masking.profiles import Masker

    profile = Profile(command=sys.orig_argv, elapsed_s=None, lines=[], exit_code=exit_code)
    profile.complete, profile.warnings = False, [f"The profile is empty: {reason}."]
    return public(Masker().masked(profile))


def load(path: Path) -> Profile:
    """Reads a saved profile. Raises UsageError, which says why, if it cannot."""
    from scaleprof._profile_json import load_profile

    profile = public(load_profile(os.fspath(path)))
    # Leaving the source out lifts a profile's own restrictions, but not those of its file.
    profile.restrictions = profile._file_restrictions = restrictions_of(os.fspath(path))
    return profile
