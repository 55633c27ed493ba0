"""Finds the devices, and picks the one that the user means."""

from collections.abc import Sequence

from gingham.base.errors import SettingError
from gingham.devices.driver import DeviceInfo, Driver
from gingham.devices.host import HOST, HostDriver

INSTALL_A_DRIVER = (
    "Install your GPU's OpenCL driver, or one for the CPU such as PoCL (pocl-opencl-icd)"
)


def list_devices() -> list[DeviceInfo]:
    from gingham.devices import opencl  # Loads the drivers, which importing gingham must not.

    return opencl.list_devices()


def open_driver(info: DeviceInfo, timed: bool = False) -> Driver:
    if info.api == HOST.api:
        return HostDriver()
    from gingham.devices.opencl import OpenCL

    return OpenCL(info.number, timed)


def choose(devices: Sequence[DeviceInfo], wanted: str) -> DeviceInfo:
    """`wanted` is a label, an API or part of a name. The best device that matches wins."""
    if "," in wanted:
        raise SettingError(
            f"GINGHAM_DEVICE={wanted!r} names several devices, but gingham drives one. Name just one."
        )
    text = _folded(wanted)
    if text == HOST.api or not (text or devices):
        return HOST
    exact = [device for device in devices if text in (device.label, device.api)]
    if matches := exact or [device for device in devices if text in _folded(device.name)]:
        return max(matches, key=lambda device: (device.target.gpu, device.strength))
    known = ", ".join(f"{device.label} ({device.name})" for device in devices)
    remedy = f"Use one of: {known}" if devices else f"There is none. {INSTALL_A_DRIVER}"
    raise SettingError(f"GINGHAM_DEVICE={wanted!r} matches no device. {remedy}.")


def _folded(text: str) -> str:
    return "".join(text.lower().split())
