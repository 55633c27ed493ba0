"""Tells the user what stays on a framework's own CPU."""

from gingham.base.errors import UnsupportedError
from gingham.base.messages import say_once
from gingham.engine import local


def stays_on_cpu(
    framework: str, what: str, why: str, where: str = "", allowed: bool = False
) -> None:
    """Once for each `what`. Unless it is `allowed`, GINGHAM_HOST=never makes this an error."""
    engine = local.engine()
    if engine.device.settings.host == "never" and not allowed:
        raise UnsupportedError(
            f"{what}{where} cannot run on the device: {why}. Set GINGHAM_HOST=allow to leave it on "
            f"{framework}'s CPU."
        )
    if what not in engine.report.on_host:
        engine.report.on_host.add(what)
        say_once(f"{what}{where} stays on {framework}'s CPU: {why}.")


def gingham_failed(error: Exception) -> str:
    gist = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    return f"gingham failed to translate it ({gist}). Please report this"
