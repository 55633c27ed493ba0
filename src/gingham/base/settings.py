"""The GINGHAM_* environment variables, read and validated in one place."""

import difflib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

import platformdirs

from gingham.base.errors import SettingError
from gingham.base.messages import say_once

PREFIX = "GINGHAM_"
YES, NO = ("1", "on", "true", "yes"), ("0", "off", "false", "no")


@dataclass(frozen=True)
class Settings:
    device: str = ""
    check: str = "on"
    host: str = "allow"
    report: Path | None = None
    cache_dir: Path = field(default_factory=lambda: platformdirs.user_cache_path("gingham"))
    serialize: bool = False
    dump: Path | None = None
    load: Path | None = None
    build_timeout: float = 60.0
    tune: float = 0.0
    profile: Path | None = None
    memory: int = 0
    torch: bool = False


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings:
    given = {
        name.removeprefix(PREFIX).lower(): value.strip()
        for name, value in environment.items()
        if name.startswith(PREFIX) and value.strip()
    }
    _reject_unknown(given)
    defaults = Settings()

    def choice(name: str, default: str, *others: str) -> str:
        value = given.get(name, default).lower()
        if value not in (default, *others):
            raise _bad(name, given[name], f"Use one of: {', '.join((default, *others))}.")
        return value

    def path(name: str) -> Path | None:
        return Path(given[name]).expanduser().absolute() if name in given else None

    def seconds(name: str, default: float) -> float:
        try:
            value = float(given.get(name, default))
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise _bad(name, given[name], "Give a number of seconds, such as 60.")
        return value

    def size(name: str) -> int:
        found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([mg])(?:i?b)?", given.get(name, "0m").lower())
        if not found:
            raise _bad(name, given[name], "Give a size, such as 2GiB or 1500MiB.")
        return int(float(found[1]) * {"m": 1 << 20, "g": 1 << 30}[found[2]])

    if (load := path("load")) and not load.is_dir():
        raise _bad("load", given["load"], "Name a folder of kernels that GINGHAM_DUMP wrote.")
    return Settings(
        device=given.get("device", ""),
        check=choice("check", "on", "twice", "strict", "off"),
        host=choice("host", "allow", "never"),
        report=path("report"),
        cache_dir=path("cache_dir") or defaults.cache_dir,
        serialize=choice("serialize", *NO, *YES) in YES,
        dump=path("dump"),
        load=load,
        build_timeout=seconds("build_timeout", defaults.build_timeout) or math.inf,
        tune=seconds("tune", defaults.tune),
        profile=path("profile"),
        memory=size("memory"),
        torch=choice("torch", *NO, *YES) in YES,
    )


def _reject_unknown(given: Mapping[str, str]) -> None:
    """A near miss is a typing mistake. Any other name may belong to somebody else's script."""
    known = [setting.name for setting in fields(Settings)]
    for name in sorted(given.keys() - set(known)):
        problem = f"{PREFIX}{name.upper()} is not a setting"
        if close := difflib.get_close_matches(name, known, n=1, cutoff=0.7):
            raise SettingError(f"{problem}. Did you mean {PREFIX}{close[0].upper()}?")
        say_once(f"{problem}, and is ignored.")


def _bad(name: str, value: str, remedy: str) -> SettingError:
    return SettingError(f"{PREFIX}{name.upper()}={value!r} is not valid. {remedy}")
