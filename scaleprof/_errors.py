"""The errors that users are meant to see."""


class UsageError(Exception):
    """Bad input. The message is one sentence that names the cause and the remedy."""


class NotAProfile(UsageError):
    """A file that is known to be something else, and so is not a damaged profile."""


class DeviceError(UsageError, ValueError):
    """A choice of devices that cannot be met. The message lists those that exist."""
