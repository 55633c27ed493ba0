"""Times one kernel on the device's own clock."""

from gingham.runtime.building import Kernel
from gingham.runtime.plan import Launch
from gingham.runtime.runner import Runner

RUNS = 5


def seconds_of(runner: Runner, launch: Launch, kernel: Kernel) -> float:
    """The median of a few runs, on whatever its buffers hold."""
    device = runner.device
    assert device.foundry
    start = runner.executable.bind(launch, kernel, runner.table)
    launches = [start(runner.table) for _ in range(RUNS)]
    device.status.reset()
    return sorted(end - begin for begin, end in map(device.foundry.driver.interval, launches))[
        RUNS // 2
    ]
