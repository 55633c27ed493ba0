"""Makes "cuda" and "mps" mean gingham's device, in every function of torch's that takes one.

A build without CUDA refuses that name before any kernel is asked, so it is changed on the way in.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from gingham.frontends import notices
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.operators.random import PICKLED_DEVICE, Generator
from gingham.frontends.pytorch.private import Tensor, replace
from gingham.frontends.pytorch.storage import DEVICE, is_ours
from gingham.graph.location import is_library

KINDS = "cuda", "mps", private.NAME
COMPRESSED = torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc
OTHER_FACTORIES = """empty_like zeros_like ones_like full_like rand_like randn_like randint_like normal
    from_file from_dlpack"""
LEGACY_TYPES = {
    f"{name}Tensor": getattr(torch, f"{name}Tensor").dtype
    for name in "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()
}


def kind_of(x: Any) -> Any:
    """For an argument that may be a type of device."""
    return private.NAME if isinstance(x, str) and x.partition(":")[0] in KINDS else x


def resolved(device: Any) -> Any:
    """A process has one device, whatever its number. Anything that names no GPU is left alone."""
    kind = device.type if isinstance(device, torch.device) else device
    return DEVICE if type(device) is int or kind_of(kind) is private.NAME else device


def _with_device(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if "device" in options:
        options["device"] = resolved(options["device"])
    options.pop("pin_memory", None)
    return original(*arguments, **options)


def _to(original: Callable[..., Tensor], x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    if not options and len(arguments) == 1:
        if type(wanted := arguments[0]) is torch.dtype:
            return original(x, dtype=wanted)  # Torch parses a keyword sooner.
        if type(wanted) is torch.device and wanted == DEVICE and x.layout is torch.strided:
            return original(x, wanted)
    first = map(resolved, arguments[:1])
    if x.layout in COMPRESSED and DEVICE in map(resolved, (*arguments[:1], options.get("device"))):
        notices.stays_on_cpu(
            "torch", f"a tensor of layout {x.layout}", "gingham has no such tensors"
        )
        return original(
            x, "cpu", *arguments[1:], **{k: y for k, y in options.items() if k != "device"}
        )
    return _with_device(original, x, *first, *arguments[1:], **options)


def _cuda(
    _: Any, x: Tensor, device: Any = None, non_blocking: bool = False, **options: Any
) -> Tensor:
    return x.to(DEVICE, **options)


def _type(
    original: Callable[..., Any], x: Tensor, dtype: Any = None, *arguments: Any, **options: Any
) -> Any:
    name = dtype.name if isinstance(dtype, _LegacyType) else dtype
    if (
        isinstance(name, str)
        and kind_of(name.removeprefix("torch.").partition(".")[0]) is private.NAME
    ):
        return x.to(DEVICE, LEGACY_TYPES[name.rpartition(".")[2]])
    return original(x, dtype, *arguments, **options)


def _set_default_type(original: Callable[..., None], kind: Any) -> None:
    sample = torch.empty(0, device="cpu").type(kind)
    original(sample.cpu().type())
    torch.set_default_device(DEVICE if is_ours(sample) else None)


class _LegacyType(type):
    """Such as torch.cuda.FloatTensor, which older scripts call."""

    dtype: torch.dtype
    name: str

    def __call__(cls, *arguments: Any, **options: Any) -> Tensor:
        given = (x.cpu() if isinstance(x, torch.Tensor) else x for x in arguments)
        return getattr(torch, cls.__name__)(*given).to(DEVICE)

    def __instancecheck__(cls, x: Any) -> bool:
        return is_ours(x) and x.dtype == cls.dtype


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, cls.__base__)

    def __call__(cls, device: Any = "cpu") -> Any:
        is_on_device = resolved(device) is DEVICE or device == PICKLED_DEVICE
        return Generator() if is_on_device else cls.__base__(device)


def _is_on(kind: str) -> property:
    """A library that heard "yes" would go on to choose a vendor's kernels."""
    original = getattr(private.TensorBase, f"is_{kind}").__get__

    def answer(x: Tensor) -> bool:
        return bool(
            original(x) or (is_ours(x) and not is_library(sys._getframe(1).f_code.co_filename))
        )

    return property(answer)


def install() -> None:
    for name in (*private.factories(), *OTHER_FACTORIES.split()):
        replace(torch, name, _with_device)
    for name in ("fftfreq", "rfftfreq"):
        replace(torch.fft, name, _with_device)
    for name in "new new_empty new_empty_strided new_zeros new_ones new_full new_tensor".split():
        replace(Tensor, name, _with_device)
    replace(Tensor, "to", _to)
    replace(Tensor, "cuda", _cuda)
    replace(Tensor, "type", _type)
    private.allow_before_initialisation(Tensor.to, Tensor.cuda)
    replace(torch, "set_default_tensor_type", _set_default_type)
    replace(Tensor, "record_stream", lambda *_: None)
    replace(Tensor, "pin_memory", lambda _, x, device=None: x)
    replace(
        private.DeviceContext,
        "__init__",
        lambda original, mode, device: original(mode, resolved(device)),
    )
    for kind in ("cuda", "mps"):
        setattr(Tensor, f"is_{kind}", _is_on(kind))
    for name, dtype in LEGACY_TYPES.items():
        setattr(
            torch.cuda, name, _LegacyType(name, (), {"dtype": dtype, "name": f"torch.cuda.{name}"})
        )
    vars(torch)["Generator"] = _AnyGenerator(
        "Generator", (torch.Generator,), {"__module__": "torch"}
    )
