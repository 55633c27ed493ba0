"""Finds the devices, and picks those that the user means."""

import contextlib
import importlib
import os
import sys
from collections import defaultdict
from collections.abc import Sequence

from gingham.base.errors import SettingError
from gingham.base.forks import claim_drivers
from gingham.base.messages import say_once
from gingham.base.settings import Settings
from gingham.devices import saved_choice
from gingham.devices.driver import DeviceInfo, Driver, Kind
from gingham.devices.families import with_family
from gingham.devices.host import HOST, HostDriver

DRIVERS = {"opencl": "OpenCL", "webgpu": "WebGPU", "vulkan": "Vulkan"}
"""By module. Importing one loads the system's drivers, which importing gingham must not."""
CLOVER = "Clover"
"""Mesa's old OpenCL 1.1, which builds nothing for newer cards and little for the others."""
INSTALL_A_DRIVER = "Run `gingham devices` to see what to install"


def list_devices(apis: Sequence[str] = tuple(DRIVERS)) -> list[DeviceInfo]:
    claim_drivers()
    # Mesa's layer for picking a default GPU only reorders them, and complains where there is no display.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    devices = []
    for api in apis:
        # On Windows the loader comes with a driver, and without it the binding cannot be imported.
        with contextlib.suppress(*[ImportError] * (sys.platform == "win32")):
            devices += importlib.import_module(f"gingham.devices.{api}").list_devices()
    return list(map(with_family, devices))


def open_driver(info: DeviceInfo, timed: bool = False) -> Driver:
    claim_drivers()
    if info.api == HOST.api:
        return HostDriver()
    module = importlib.import_module(f"gingham.devices.{info.api}")
    driver: Driver = getattr(module, DRIVERS[info.api])(info, timed)
    return driver


def count_chosen(settings: Settings) -> int:
    """How many devices `chosen` will give. This loads no driver."""
    return len(settings.device.split(",")) if settings.device else len(saved_choice.read()) or 1


def chosen(settings: Settings, turn: int = 0) -> list[DeviceInfo]:
    """The named devices, else the saved ones, else the best. Processes on one machine take turns."""
    named = {_folded(part).partition(":")[0] for part in settings.device.split(",")} - {HOST.api}
    # SPIR-V is hard to edit, so whoever wants kernels as files gets it only by name.
    left_out = {"vulkan"} - named if settings.dump or settings.load else set()
    apis = [x for x in DRIVERS if x not in left_out]
    if settings.device:
        devices = list_devices(sorted(named) if named <= DRIVERS.keys() else apis)
        try:
            return choose_all(devices, settings.device)
        except SettingError as error:
            raise SettingError(f"GINGHAM_DEVICE: {error}") from None
    if saved := saved_choice.read():
        devices = list_devices(sorted({x.api for x in saved} & DRIVERS.keys()))
        return saved_choice.find(saved, devices) or [choose(list_devices(apis), "")] * len(saved)
    favourite = "opencl" if left_out else "vulkan"  # Nothing beats a card that it lists.
    devices = [] if sys.platform == "darwin" else list_devices([favourite])
    if turn or not any(x.kind == Kind.DISCRETE and x.route != CLOVER for x in devices):
        devices = list_devices(apis)
    best = [x for x in distinct_cards(devices) if x.kind == max(y.kind for y in devices)]
    return [best[turn % len(best)] if turn and best else choose(devices, "")]


def is_pinned(settings: Settings, device: DeviceInfo, number: int) -> bool:
    """Whether the user has asked for this very route, as the `number`th device, and not just for a card."""
    wanted = _folded(settings.device.split(",")[number]) if settings.device else ""
    is_named = wanted in (device.label, device.api) or wanted not in _folded(device.name)
    return device == HOST or is_named or bool(not wanted and saved_choice.read())


def next_routes(settings: Settings, first: DeviceInfo, same_card: bool = False) -> list[DeviceInfo]:
    """The other ways to its card, and then other devices unless that card was asked for. Best first."""
    devices = list_devices(
        [x for x in DRIVERS if x != "vulkan" or not (settings.dump or settings.load)]
    )
    cards = same_cards(devices)
    others = [x for x in cards if (x.api, x.number) != (first.api, first.number)]
    card = next((cards[x] for x in cards if x not in others), None)
    own = [x for x in others if cards[x] == card or x.kind == first.kind == Kind.CPU]
    return own if same_card or settings.device else list(dict.fromkeys(own + others))


def preference(device: DeviceInfo) -> tuple[float, ...]:
    """Any GPU beats a CPU. Vulkan is the fastest way to one, and then OpenCL, except on macOS."""
    return (
        device.kind > Kind.CPU,
        device.route != CLOVER,
        device.route == "Metal",
        device.kind,
        device.api == "vulkan" and device.kind > Kind.CPU,
        device.api == "opencl",
        device.route == "Vulkan",
        device.strength,
    )


def same_cards(devices: Sequence[DeviceInfo]) -> dict[DeviceInfo, DeviceInfo]:
    """For each device, the best way to its card. Several drivers may list one, each by its own name."""
    cards: dict[DeviceInfo, DeviceInfo] = {}
    routes: dict[DeviceInfo, set[str]] = defaultdict(set)
    for device in sorted(devices, key=preference, reverse=True):
        alike = [
            card
            for card, taken in routes.items()
            if (card.vendor, card.kind) == (device.vendor, device.kind)
            and device.route not in taken
        ]
        match = max(alike, key=lambda card: card.name == device.name, default=device)
        cards[device] = device if device.kind == Kind.CPU else match
        routes[cards[device]].add(device.route)
    return cards


def distinct_cards(devices: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    """Best first."""
    return list(dict.fromkeys(same_cards(devices).values()))


def choose_all(devices: Sequence[DeviceInfo], wanted: str) -> list[DeviceInfo]:
    """Each name between commas picks a card that the earlier ones have left. A label means itself."""
    cards = same_cards(devices) | {HOST: HOST}
    picked: list[DeviceInfo] = []
    for part in wanted.split(","):
        if not part.strip():
            raise SettingError(
                f"The list of devices {wanted!r} has an empty entry. Remove its comma."
            )
        device, taken = choose(devices, part), {cards[x] for x in picked}
        if cards[device] in taken and _folded(part) in (device.label, HOST.api):
            say_once(f"{wanted!r} names {device.name} twice, so it does the work of two.")
        elif cards[device] in taken:
            left = [x for x in _matching(devices, part) if cards[x] not in taken]
            if not left:
                raise SettingError(
                    f"{wanted!r} asks for more cards than there are: {part.strip()!r} matches only "
                    f"{device.name}. See `gingham devices`."
                )
            device = max(left, key=preference)
        picked.append(device)
    return picked


def choose(devices: Sequence[DeviceInfo], wanted: str) -> DeviceInfo:
    """`wanted` is a label, an API or part of a name. The best device that matches wins."""
    if _folded(wanted) == HOST.api or not (wanted or devices):
        return HOST
    if matches := _matching(devices, wanted):
        return max(matches, key=preference)
    known = ", ".join(f"{device.label} ({device.name})" for device in devices)
    remedy = f"Use one of: {known}" if devices else f"There is none. {INSTALL_A_DRIVER}"
    raise SettingError(f"{wanted.strip()!r} matches no device. {remedy}.")


def _matching(devices: Sequence[DeviceInfo], wanted: str) -> list[DeviceInfo]:
    text = _folded(wanted)
    exact = [x for x in devices if text in (x.label, x.api)]
    named = [x for x in devices if text in _folded(x.name)]
    return exact or named or [x for x in devices if text in _folded(x.route)]


def _folded(text: str) -> str:
    return "".join(text.lower().split())
