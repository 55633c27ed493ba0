"""What TensorFlow tells the user's own code about GPUs: that there is one, gingham's device.

Each answer takes TensorFlow's own function first, and leaves to it whatever is about the CPU.
Settings are remembered, and change nothing: gingham's memory grows as it is needed anyway.
"""

import functools
from collections.abc import Callable
from typing import Any

from gingham.engine import local
from gingham.frontends.asking import answer_users
from gingham.frontends.tensorflow import private
from gingham.frontends.tensorflow.private import tf

PHYSICAL = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
LOGICAL = tf.config.LogicalDevice("/device:GPU:0", "GPU")
_settings: dict[str, Any] = {"visible": True, "growth": False, "configuration": None}


def _unless_real(answer: Any, original: Any, *arguments: Any, **options: Any) -> Any:
    """With CUDA, TensorFlow may have a GPU of its own to list."""
    if tf.config.list_physical_devices("GPU"):
        return original(*arguments, **options)
    return answer(original, *arguments, **options)


def _list(gpu: Any, hideable: bool, original: Any, device_type: str | None = None) -> list[Any]:
    is_listed = device_type in (None, "GPU") and (_settings["visible"] or not hideable)
    return [*original(device_type), *[gpu] * is_listed]


def _set_visible(original: Any, devices: Any, device_type: str | None = None) -> None:
    devices = devices if isinstance(devices, list) else [devices]
    if device_type in (None, "GPU"):
        _settings["visible"] = PHYSICAL in devices
    if others := [x for x in devices if x != PHYSICAL]:
        original(others, device_type)


def _get(setting: str, original: Any, device: Any) -> Any:
    return _settings[setting] if device == PHYSICAL else original(device)


def _set(setting: str, original: Any, device: Any, *value: Any, **named: Any) -> None:
    if device == PHYSICAL:
        (_settings[setting],) = (*value, *named.values())
    else:
        original(device, *value, **named)


def _details(original: Any, device: Any) -> Any:
    return (
        {"device_name": local.engine().device.info.name} if device == PHYSICAL else original(device)
    )


def _memory(original: Any, device: str) -> Any:
    if "GPU" not in device.upper():
        return original(device)
    pool = local.engine().device.pool
    return {"current": pool.in_use, "peak": pool.peak}


def _reset_memory(original: Any, device: str) -> Any:
    if "GPU" not in device.upper():
        return original(device)
    return local.engine().device.pool.reset_peak()


def _local_devices(original: Any, *arguments: Any, **options: Any) -> list[Any]:
    found = original(*arguments, **options)
    described = f"device: 0, name: {local.engine().device.info.name}"
    gpu = type(found[0])(name=LOGICAL.name, device_type="GPU", physical_device_desc=described)
    return [*found, *[gpu] * _settings["visible"]]


ANSWERS: dict[str, Callable[..., Any]] = {
    "list_physical_devices": functools.partial(_list, PHYSICAL, False),
    "list_logical_devices": functools.partial(_list, LOGICAL, True),
    "get_visible_devices": functools.partial(_list, PHYSICAL, True),
    "set_visible_devices": _set_visible,
    **{
        f"{verb}_{name}": functools.partial(function, setting)
        for verb, function in (("get", _get), ("set", _set))
        for name, setting in (
            ("memory_growth", "growth"),
            ("logical_device_configuration", "configuration"),
            ("virtual_device_configuration", "configuration"),
        )
    },
    "get_device_details": _details,
    "get_memory_info": _memory,
    "reset_memory_stats": _reset_memory,
    "is_gpu_available": lambda *_, **__: _settings["visible"],
    "gpu_device_name": lambda _: LOGICAL.name * _settings["visible"],
    "list_local_devices": _local_devices,
}


def show() -> None:
    modules = [private.device_lib]
    for version in (tf, tf.compat.v1, tf.compat.v2):
        modules += [version.config, version.config.experimental, version.test]
    for name, answer in ANSWERS.items():
        answer_users(modules, name, functools.partial(_unless_real, answer))
