"""Turns pyopencl's errors into gingham's.

CL_OUT_OF_RESOURCES means two things. Work that is refused with it lacks memory, and can be tried again.
Work that was accepted and then fails with it has met a fault or a reset of the device.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import pyopencl

from gingham.base.errors import DeviceError, DeviceFullError, DeviceLostError

cl: Any = pyopencl
P = ParamSpec("P")
T = TypeVar("T")
NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
"""Intel's driver gives the second for the device's memory too."""
SHORTAGES = (*NO_MEMORY, cl.status_code.OUT_OF_RESOURCES)
WAITS = ("clFinish", "clWaitForEvents", "clEnqueueReadBuffer", "clEnqueueMapBuffer")


def failed(action: str, status: int) -> Exception:
    text = f"{action} failed: {cl.status_code.to_string(status, '<status %d>')}"
    if action in WAITS and status not in NO_MEMORY:
        return DeviceLostError.of("The OpenCL device", text)
    if status in SHORTAGES:
        return DeviceFullError(text)
    return DeviceError(
        f"The OpenCL driver failed: {text}. If this happens again, update the driver, "
        "or choose another device with GINGHAM_DEVICE."
    )


def translated(method: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(method)
    def translating(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return method(*arguments, **options)
        except cl.Error as error:
            raise failed(error.routine, error.code) from None

    return translating
