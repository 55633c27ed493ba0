"""Errors meant for users. Each message gives the cause and a remedy."""

from collections.abc import Sequence


class GinghamError(Exception):
    """Base of every error that gingham raises on purpose."""


class SettingError(GinghamError):
    """A GINGHAM_* variable holds something that gingham cannot use."""


class UnsupportedError(GinghamError):
    """The program needs an operation or a type that is not available."""


class OutOfMemoryError(GinghamError):
    """The device cannot hold what the program needs."""


class DeviceFullError(MemoryError):
    """One request found no room, which may pass. The engine frees what it can, and tries again."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(
            f"Out of device memory{f' ({reason})' * bool(reason)}. Close other programs that use "
            "the device, or use a smaller batch or model."
        )


class DeviceError(GinghamError):
    """The device failed, and no permitted repair helped."""


class BadMemoryError(DeviceError):
    """Whoever can should retire these buffers, and do the work again in others."""

    def __init__(self, text: str, buffers: Sequence[object]) -> None:
        super().__init__(text)
        self.buffers = buffers


class DeviceLostError(DeviceError):
    """The device was reset, which is no fault of the kernel that happens to meet it."""

    @classmethod
    def of(cls, device: str, reason: str = "") -> "DeviceLostError":
        return cls(
            f"{device} was lost{f' ({reason})' * bool(reason)}, and the arrays on it with it. Its "
            "driver was reset, or the system's watchdog stopped a long kernel. Restart from a "
            "checkpoint; if it happens again, use a smaller batch, or a GPU that drives no display."
        )


class NotOnDeviceError(Exception):
    """No rule covers this form of an operation, so it takes another way. The text may say why."""
