"""Errors meant for users. Each message gives the cause and a remedy."""


class GinghamError(Exception):
    """Base of every error that gingham raises on purpose."""


class SettingError(GinghamError):
    """A GINGHAM_* variable holds something that gingham cannot use."""


class UnsupportedError(GinghamError):
    """The program needs an operation or a type that is not available."""


class OutOfMemoryError(GinghamError):
    """The device cannot hold what the program needs."""


class DeviceError(GinghamError):
    """The device failed, and no permitted repair helped."""
