"""Where in the user's program an operation came from."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import re
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

FRAMEWORKS = frozenset(
    "gingham jax jaxlib keras tf_keras tensorflow tensorflow_probability flax optax numpyro "
    "equinox haiku chex optree numpy absl typer click torch torchvision timm transformers peft "
    "accelerate lightning pytorch_lightning lightning_fabric".split()
)
_QUOTED = r'"((?:[^"\\]|\\.)*)"'
_FRAME = re.compile(rf"(?:{_QUOTED}\()?{_QUOTED}:(\d+)")
_NAME = re.compile(rf"loc\((?:fused\[)?(?:\"[\w.]+:\"\()?{_QUOTED}(?!:)")
_TRANSFORM = re.compile(r"(?:jvp|transpose|vmap|remat|checkpoint)\((.*)\)", re.DOTALL)
_PLUMBING = re.compile(
    r"p?jit\(.*\)|while|body|cond|branch_\d+_fun|closed_call|eval_jaxpr|checkpoint|"
)


class Frame(NamedTuple):
    function: str
    file: str
    line: int


@dataclass(frozen=True, eq=False)
class Location:
    """Few locations are ever shown, so each is parsed only when asked."""

    op: str
    """The StableHLO name."""
    raw: object = ""
    """An MLIR location."""
    caller: Location | None = None
    stack: tuple[Frame, ...] = ()
    """Python's stack when the program was compiled. JAX itself records only the innermost frames."""

    @functools.cached_property
    def _text(self) -> str:
        return str(self.raw)

    def __getstate__(self) -> dict[str, object]:
        """What holds in any process. Whoever loads it supplies the stack."""
        plain = {x.name: getattr(self, x.name) for x in dataclasses.fields(self)}
        return plain | {"raw": str(self.raw), "stack": ()}

    @property
    def frames(self) -> list[Frame]:
        """Innermost first."""
        own = [Frame(f, _unescape(path), int(n)) for f, path, n in _FRAME.findall(self._text)]
        # JAX traces a jitted library function once, so its frames may be another caller's.
        if self.caller and self.caller.caller and own and is_framework(own[0].file):
            own = []
        return own + (self.caller.frames if self.caller else list(self.stack))

    @property
    def scopes(self) -> list[str]:
        name = _NAME.match(self._text)
        parts = _split_scopes(_unescape(name[1])) if name else []
        own = [_without_transforms(part) for part in (parts if self.op == "call" else parts[:-1])]
        outer = self.caller.scopes if self.caller else []
        return outer + [scope for scope in own if not _PLUMBING.fullmatch(scope)]

    @property
    def layer(self) -> str:
        """The named scopes around the op. Optimizers open none, and are known by their class."""
        optimizers = (f.function for f in self.frames if f.function.endswith(".update_step"))
        return "/".join(self.scopes) or next(optimizers, "").partition(".")[0].lower()

    @property
    def source(self) -> str:
        """The innermost line outside the frameworks."""
        frame = next((f for f in self.frames if not is_framework(f.file)), None)
        return f"{frame.file}:{frame.line}" if frame else ""

    def __str__(self) -> str:
        layer = f' in layer "{self.layer}"' if self.layer else ""
        return self.op + layer + (f" at {self.source}" if self.source else "")


@dataclass(frozen=True, eq=False)
class Argument(Location):
    """One of a program's arguments, at the place where the program was called."""

    name: str = ""
    shape: tuple[int, ...] = ()


def argument_of(program: Location, number: int, raw: object, shape: tuple[int, ...]) -> Argument:
    """JAX names each after the function's parameter, as in `batch['image']`."""
    name = _NAME.match(str(raw))
    own = _unescape(name[1]) if name else str(number)
    return Argument(program.op, caller=program, name=own, shape=shape)


def current_location() -> Location:
    frames = traceback.walk_stack(sys._getframe())
    stack = tuple(Frame(f.f_code.co_name, f.f_code.co_filename, line) for f, line in frames)
    return Location("program", stack=stack)


def _unescape(text: str) -> str:
    """MLIR writes a byte as a backslash and two hexadecimal digits."""

    def byte(match: re.Match[bytes]) -> bytes:
        return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())

    return re.sub(rb"\\(\\|[0-9A-F]{2})", byte, text.encode()).decode(errors="replace")


def _split_scopes(name: str) -> list[str]:
    parts, depth = [""], 0
    for character in name:
        depth += (character == "(") - (character == ")")
        if character == "/" and depth <= 0:
            parts.append("")
        else:
            parts[-1] += character
    return parts


def _without_transforms(scope: str) -> str:
    while match := _TRANSFORM.fullmatch(scope):
        scope = match[1]
    return scope


@functools.cache
def is_framework(file: str) -> bool:
    path = Path(file)
    for folder in ("site-packages", "dist-packages"):
        if folder in path.parts[:-1]:
            return path.parts[path.parts.index(folder) + 1] in FRAMEWORKS
    loaded = (getattr(sys.modules.get(name), "__path__", ()) for name in FRAMEWORKS)
    homes = [sysconfig.get_path("stdlib"), *(home for homes in loaded for home in homes)]
    is_launcher = file.startswith("<frozen") or path.name == "gingham"
    return is_launcher or any(path.is_relative_to(home) for home in homes)


def is_library(file: str) -> bool:
    """It is installed, and so not the user's own code."""
    return is_framework(file) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


class PicklerWithoutLocations(pickle.Pickler):
    def reducer_override(self, x: object) -> Any:
        return (type(None), ()) if isinstance(x, Location) else NotImplemented
