"""`scaleprof view`: shows or converts a saved profile."""

from scaleprof._cli.options import Parser
from scaleprof._cli.saved import refuse_to_replace, show_and_save
from scaleprof._outputs import Output
from scaleprof._profile_json import load_profile


def view(arguments: list[str]) -> int:
    parser = Parser(
        prog="scaleprof view",
        usage="%(prog)s PROFILE [-o FILE]... [--process WHICH]...",
        description="Show or convert a saved profile, without the program or its sources.",
    )
    parser.add_report_options()
    parser.add_process_option()
    parser.add_argument("profile", metavar="PROFILE", help="a .json file that scaleprof wrote")
    options = parser.parse_args(arguments)

    outputs = [Output(name, is_recording=False) for name in options.output]
    refuse_to_replace([options.profile], outputs)
    show_and_save(load_profile(options.profile), outputs, options)
    return 0
