"""Changes to environment variables."""

from collections.abc import Mapping, MutableMapping


def set_variables(environment: MutableMapping[str, str], values: Mapping[str, str | None]) -> None:
    """A value of None removes its variable."""
    for name, value in values.items():
        if value is None:
            environment.pop(name, None)
        else:
            environment[name] = value
