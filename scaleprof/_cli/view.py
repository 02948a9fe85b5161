"""`scaleprof view`: shows or converts a saved profile."""

import contextlib
import os
from pathlib import Path

from scaleprof._cli.options import Parser
from scaleprof._cli.saved import outputs_beside, show_and_save
from scaleprof._errors import UsageError
from scaleprof._outputs import Output
from scaleprof._permissions import restrictions_of
from scaleprof._profile_json import load_profile


def view(arguments: list[str]) -> int:
    parser = Parser(
        prog="scaleprof view",
        usage="%(prog)s PROFILE [-o FILE]... [--open] [OPTIONS]",
        description="Show or convert a saved profile, without the program or its sources.",
    )
    parser.add_report_options()
    parser.add_process_option()
    parser.add_argument("--open", action="store_true", help="open the HTML page in the browser")
    parser.add_argument("profile", metavar="PROFILE", help="a .json file that scaleprof wrote")
    options = parser.parse_args(arguments)
    if options.open and options.json:
        parser.error("a browser could print into the JSON, so give only one of --open and --json")

    outputs = outputs_beside([options.profile], options)
    profile = load_profile(options.profile)
    pages = [output for output in outputs if output.extension == ".html"]
    if options.open and not pages:
        pages.append(_temporary_page(options.profile))
        outputs += pages
    show_and_save(profile, outputs, options)
    if options.open:
        _open(pages[0])
    return 0


def _temporary_page(profile_path: str) -> Output:
    """It is left in place, since the browser reads it after we have gone."""
    import tempfile

    try:
        folder = tempfile.mkdtemp(prefix="scaleprof-")  # which only this user can read
    except OSError as error:
        raise UsageError(
            f"cannot make a temporary folder ({error.strerror}); name the page with -o FILE.html"
        ) from None
    path = os.path.join(folder, "scaleprof.html")
    return Output(path, is_recording=False, restrictions=restrictions_of(profile_path))


def _open(page: Output) -> None:
    import webbrowser

    with contextlib.suppress(webbrowser.Error, OSError, ValueError):  # the last for a bad BROWSER
        if webbrowser.open(Path(page.path).as_uri()):
            return
    raise UsageError(
        f"no browser could be started; set BROWSER to one, or copy {page.path} to a machine "
        "that has one"
    )
