"""`torch.gingham`, whose public names also answer for `torch.cuda`, `torch.mps` and `torch.accelerator`.

There is one device and one queue, so most arguments make no difference.
"""

import contextlib
import functools
import inspect
import os
import sys
import time
from collections import Counter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from gingham.base.errors import UnsupportedError
from gingham.base.messages import amount
from gingham.engine import local
from gingham.frontends.pytorch.cuda import distributed
from gingham.frontends.pytorch.operators.random import generator
from gingham.frontends.pytorch.private import Tensor
from gingham.frontends.pytorch.recording.recorder import recorder
from gingham.frontends.pytorch.recording.signals import holding
from gingham.frontends.pytorch.storage import DEVICE

if TYPE_CHECKING:
    from gingham.runtime.memory import Pool

CUDA_LOADERS = "torch.", "bitsandbytes"
"""They would go on to load NVIDIA's libraries, and have a way to do without."""
MODULES = """cuda cuda.random cuda.memory cuda.graphs mps backends.mps accelerator accelerator.random
    accelerator.memory"""


def is_available() -> bool:
    return True


def is_available_as_cuda() -> bool:
    return not sys._getframe(1).f_globals.get("__name__", "").startswith(CUDA_LOADERS)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _no(*_: Any, **__: Any) -> bool:
    return False


is_initialized = is_available
is_current_stream_capturing = can_device_access_peer = _no
init = empty_host_cache = ipc_collect = set_stream = set_sync_debug_mode = _nothing
set_per_process_memory_fraction = reset_accumulated_memory_stats = _nothing


def device_count() -> int:
    """Under torchrun, each process has one of its own, or shares one."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    distributed.take_turn(device if isinstance(device, int) else torch.device(device).index or 0)


current_device_index, set_device_index = current_device, set_device


class device(contextlib.nullcontext[Any]):
    pass


stream = device_of = device_index = device


def get_device_name(device: Any = None) -> str:
    return local.engine().device.info.name


def get_device_capability(device: Any = None) -> tuple[int, int]:
    """Scripts ask this to learn whether bfloat16 is fast."""
    return (8, 0) if local.engine().device.info.target.dialect.unit_for("bfloat16") else (7, 0)


def get_device_properties(device: Any = None) -> SimpleNamespace:
    target, (major, minor) = local.engine().device.info.target, get_device_capability()
    return SimpleNamespace(
        name=get_device_name(),
        total_memory=target.memory_bytes,
        multi_processor_count=target.units,
        major=major,
        minor=minor,
    )


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return including_emulation or get_device_capability() >= (8, 0)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def synchronize(device: Any = None) -> None:
    recorder.synchronize()


class Stream:
    device, device_index, is_capturing = DEVICE, 0, _no
    wait_stream = wait_event = __init__ = __exit__ = _nothing

    def __enter__(self) -> "Stream":
        return self

    def synchronize(self) -> None:
        synchronize()

    def query(self) -> bool:
        synchronize()
        return True

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record()
        return event


class Event(Stream):
    """One that is timed waits for the device."""

    wait = _nothing

    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timed, self._time = enable_timing, 0.0

    def record(self, stream: Any = None) -> None:
        if self._is_timed:
            synchronize()
            self._time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return (end._time - self._time) * 1e3


current_stream = default_stream = Stream


def make_graphed_callables(callables: Any, *_: Any, **__: Any) -> Any:
    """A step is one program already."""
    return callables


class CUDAGraph:
    def __init__(self, *_: Any, **__: Any) -> None:
        raise UnsupportedError(
            "gingham cannot capture a CUDA graph. Run the step itself, which is one program already."
        )


# Memory


def _pool() -> "Pool":
    recorder.release_memory()
    return local.engine().device.pool


def memory_allocated(device: Any = None) -> int:
    return _pool().in_use


def memory_reserved(device: Any = None) -> int:
    return _pool().reserved


def max_memory_reserved(device: Any = None) -> int:
    return _pool().peak


def reset_peak_memory_stats(device: Any = None) -> None:
    _pool().reset_peak()


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return max(_pool().ceiling - memory_reserved(), 0), _pool().target.memory_bytes


def memory_stats(device: Any = None) -> dict[str, int]:
    """CUDA's other counts, such as those of its retries, read as 0."""
    used, reserved, peak = memory_allocated(), memory_reserved(), max_memory_reserved()
    stats: Counter[str] = Counter()
    for kind, now in (("allocated", used), ("active", used), ("reserved", reserved)):
        stats.update({f"{kind}_bytes.all.current": now, f"{kind}_bytes.all.peak": peak})
    return stats


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return "\n".join(f"{name}: {amount(size)}" for name, size in memory_stats().items())


@holding
def empty_cache() -> None:
    if local.opened:
        local.engine().device.pool.release_idle()


max_memory_allocated, reset_max_memory_allocated = max_memory_reserved, reset_peak_memory_stats
current_allocated_memory, driver_allocated_memory = memory_allocated, memory_reserved
get_memory_info = mem_get_info


# Random numbers


def manual_seed(seed: int) -> None:
    generator.manual_seed(int(seed))


def initial_seed() -> int:
    return generator.initial_seed()


def seed() -> None:
    generator.seed()


def get_rng_state(device: Any = None) -> Tensor:
    return generator.get_state()


def set_rng_state(new_state: Tensor, device: Any = None) -> None:
    generator.set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Any) -> None:
    set_rng_state(next(iter(new_states)))


manual_seed_all, seed_all, default_generators = manual_seed, seed, (generator,)


def stand_in() -> None:
    """Each function gets a copy of its own, since torch's compiler tells them apart by identity."""
    for module in filter(None, (sys.modules.get(f"torch.{x}") for x in MODULES.split())):
        for name in globals().keys() & vars(module).keys():
            own = globals()[name]
            if name == "is_available" and module is not torch.accelerator:
                own = is_available_as_cuda
            if getattr(own, "__module__", "") == __name__ and not name.startswith("_"):
                if inspect.isfunction(own):
                    own = functools.update_wrapper(functools.partial(own), vars(module)[name])
                vars(module)[name] = own
    vars(torch.cuda)["default_generators"] = default_generators
    for name in ("range_push", "range_pop", "mark"):
        vars(torch.cuda.nvtx)[name] = functools.partial(_nothing)
    for name in ("start", "stop"):
        vars(torch.cuda.profiler)[name] = functools.partial(_nothing)
