"""The error that users are meant to see."""


class UsageError(Exception):
    """Bad input. The message is one sentence that names the cause and the remedy."""
