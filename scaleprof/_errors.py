"""The errors that users are meant to see."""


class UsageError(Exception):
    """Bad input. The message is one sentence that names the cause and the remedy."""


class DeviceError(UsageError, ValueError):
    """A choice of devices that cannot be met. The message lists those that exist."""
