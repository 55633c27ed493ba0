"""The choice among devices, and the OpenCL binding."""

import numpy as np
import pytest

from gingham.base.errors import SettingError
from gingham.base.target import Target
from gingham.devices.discovery import choose
from gingham.devices.driver import DeviceInfo, Kind


def test_choosing_a_device():
    cpu = DeviceInfo("opencl", 0, "Some CPU", "1", Target(gpu=False), strength=9)
    weak, strong = (
        DeviceInfo("opencl", n, f"Radeon RX 5{n}0", "1", Target(), n, Kind.DISCRETE) for n in (1, 2)
    )
    devices = [cpu, weak, strong]
    assert [choose(devices, x) for x in ("", "OpenCL", "opencl:0", "rx510")] == [
        strong,
        strong,
        cpu,
        weak,
    ]
    assert choose([], "").api == "host"
    with pytest.raises(
        SettingError, match=r"'voodoo' matches no device.*opencl:1 \(Radeon RX 510\)"
    ):
        choose(devices, "voodoo")


def test_a_fill_crosses_its_windows(cpu_engine, monkeypatch):
    monkeypatch.setattr("gingham.devices.opencl.FILL_WINDOW", 4096)
    driver, expected = cpu_engine.device.driver, np.zeros(13_000, np.uint8)
    driver.write(buffer := driver.allocate(expected.size), expected)
    for byte, start, stop in ((1, 5, 12_300), (2, 4100, 4103), (3, 8192, 12_288)):
        driver.fill(buffer, byte, start, stop - start)
        expected[start:stop] = byte
    driver.finish()
    np.testing.assert_array_equal(cpu_engine.device.download(buffer, np.uint8, 13_000), expected)
