"""Times one kernel on the device's own clock."""

from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.executor import Execution
from gingham.runtime.program import Launch

RUNS = 5


def seconds_of(execution: Execution, launch: Launch, kernel: CompiledKernel) -> float:
    """The median of a few runs, on whatever its buffers hold."""
    device = execution.device
    assert device.kernel_cache
    start = execution.executable.bind(launch, kernel)
    launches = [start(execution.table) for _ in range(RUNS)]
    device.status.reset()
    return sorted(end - begin for begin, end in map(device.kernel_cache.driver.interval, launches))[
        RUNS // 2
    ]
