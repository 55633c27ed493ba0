"""`gingham devices` and `gingham doctor`."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from gingham.base.errors import OutOfMemoryError, SettingError
from gingham.base.messages import amount, say
from gingham.base.settings import Settings
from gingham.base.target import UNKNOWN_MEMORY
from gingham.cli import bug_report, output
from gingham.cli.advice import advice
from gingham.devices import discovery, saved_choice
from gingham.devices.driver import DeviceInfo
from gingham.devices.host import HOST
from gingham.diagnosis.doctor import LOAD, MEMORY, Tell, diagnose
from gingham.engine import routes
from gingham.runtime.repairs import Repairs

KINDS = ("CPU", "integrated GPU", "GPU")


def _described(info: DeviceInfo, settings: Settings) -> dict[str, Any]:
    target = info.target
    return {
        "id": info.label,
        "name": info.name,
        "api": info.api,
        "through": info.route,
        "driver": info.driver,
        "kind": KINDS[info.kind],
        "memory_bytes": None if target.memory_bytes == UNKNOWN_MEMORY else target.memory_bytes,
        "buffer_bytes": target.buffer_bytes,
        "local_bytes": target.local_bytes,
        "group_size": target.group_size,
        "float64": target.float64,
        "repairs": Repairs(settings.cache_dir, info).summary(),
    }


def show(settings: Settings, use: str | None, forget: bool, as_json: bool) -> int:
    devices, notes = discovery.list_devices(), []
    if forget:
        saved_choice.forget()
    if use is not None:
        saved_choice.write(discovery.choose_all(devices, use))
        notes.append(f"The choice is saved in {saved_choice.path()}.")
    try:
        chosen = discovery.chosen(settings)
    except SettingError as error:  # The list is what helps then.
        chosen, notes = [], [*notes, str(error)]
    notes += ["GINGHAM_DEVICE is set, and overrides any saved choice."] * bool(
        settings.device and chosen
    )
    notes += advice(devices)
    faults = {x: fault for x in devices if (fault := routes.known_fault(x, settings))}
    notes += [f"{x.label} {fault}, so it is used only if named." for x, fault in faults.items()]
    chosen = [
        routes.working_route(x, settings, n) if x in faults else x for n, x in enumerate(chosen)
    ]
    cards = discovery.same_cards(devices)
    rows = [
        _described(x, settings)
        | {"default": x in chosen, "same_card_as": None if cards[x] == x else cards[x].label}
        for x in devices
    ]
    if as_json:
        output.as_json({"devices": rows, "notes": notes})
    else:
        if rows:
            output.table(("", "Device", "Kind", "Limits", "Remembered repairs"), map(_row, rows))
        legend = "* is used by default. Choose another with `gingham devices --use NAME`."
        for note in (legend if rows else "There is no OpenCL, Vulkan or WebGPU device.", *notes):
            output.line(note)
    return 0 if devices and chosen else output.FOUND


def _row(device: dict[str, Any]) -> list[str]:
    memory = f"{amount(device['memory_bytes'])}, " if device["memory_bytes"] else ""
    twin = f"\nthe card of {device['same_card_as']}" if device["same_card_as"] else ""
    return [
        f"{'*' if device['default'] else ' '} {device['id']}",
        f"{device['name']}\n{device['through']}, {device['driver'].removeprefix(device['through']).strip()}",
        device["kind"] + twin,
        f"{memory}{amount(device['buffer_bytes'])} a buffer\ngroups of {device['group_size']}, "
        f"{amount(device['local_bytes'])} local{', float64' * device['float64']}",
        ", ".join(device["repairs"]) or "none",
    ]


@contextlib.contextmanager
def _telling(at_length: bool) -> Iterator[Tell]:
    """Where stderr is no terminal, a burn-in gets a line for each tenth."""
    console, told = Console(stderr=True), set[tuple[str, int]]()

    def tell(area: str, share: float) -> None:
        status.update(f"Examining: {area}" + f", {share:.0%}" * bool(share))
        tenth = area, int(10 * share)
        if at_length and tenth[1] and tenth not in told and not console.is_terminal:
            told.add(tenth)
            say(f"examining {area}: {tenth[1]}0%")

    with console.status("Starting") as status:
        yield tell


def doctor(
    settings: Settings, device: str | None, timeout: float, minutes: float, as_json: bool
) -> int:
    chosen = discovery.chosen(dataclasses.replace(settings, device=device or settings.device))
    if HOST in chosen:
        if not as_json:
            bug_report.show([])
        raise SettingError(f"There is no device to examine. {discovery.INSTALL_A_DRIVER}.")
    results: list[dict[str, Any]] = []
    for info in dict.fromkeys(chosen):
        with _telling(bool(minutes)) as tell:
            found = diagnose(info, settings, timeout, tell, minutes)
        times = found.times
        verdicts = {x: found.verdict(x) for x in found.problems}
        results.append({
            "device": _described(info, settings),
            "healthy": _verdict(verdicts.values()),
            "areas": {x: {"ok": ok, "problems": found.problems[x]} for x, ok in verdicts.items()},
            "repairs_stored": found.repairs,
            "memory_tested_bytes": found.memory_tested,
            "speed": times | {"beats_cpu": times["device_ms"] < times["cpu_ms"]} if times else None,
        })  # fmt: skip
        if not as_json:
            _tell(results[-1])
    healthy = _verdict(x["healthy"] for x in results)
    if as_json:
        output.as_json({"healthy": healthy, "results": results})
    else:
        bug_report.show(results)
    if healthy is None:
        raise OutOfMemoryError(
            "No fault was found, but too little memory was free to examine everything. Close other "
            "programs that use the device, and run this again."
        )
    return 0 if healthy else output.FOUND


def _verdict(parts: Iterable[bool | None]) -> bool | None:
    """None stands for what has not been examined, and a fault outweighs it."""
    return min(parts, key=[False, None, True].index)


def _tell(result: dict[str, Any]) -> None:
    device, speed = result["device"], result["speed"]
    output.line(f"{device['name']} ({device['id']}, driver {device['driver']})", "bold")
    marks = {
        True: Text("ok", "green"),
        False: Text("FAULT", "bold red"),
        None: Text("not examined", "yellow"),
    }
    rows = (
        (area, marks[x["ok"]], "".join(x["problems"][:1])) for area, x in result["areas"].items()
    )
    output.table(("Area", "Verdict", ""), rows)
    output.line(f"Memory tested: {amount(result['memory_tested_bytes'])}.")
    output.line(f"Repairs stored: {', '.join(result['repairs_stored']) or 'none'}.")
    if speed:
        output.line(
            f"This device {'beats' if speed['beats_cpu'] else 'does not beat'} the CPU: a small CNN's "
            f"step takes {speed['device_ms']:.3g} ms, against {speed['cpu_ms']:.3g} ms with JAX's CPU."
        )
    if result["healthy"]:
        output.line("The device is healthy.", "bold green")
    elif faulty := [area for area, x in result["areas"].items() if x["problems"]]:
        hardware = {LOAD, MEMORY}
        remedies = [
            "The card itself may be failing. Undo any overclocking, see to its cooling, and train "
            "with GINGHAM_CHECK=twice."
        ] * bool(hardware & set(faulty))
        remedies += [
            "Keep the checks on, and try a newer driver. `gingham bundle` writes a test for the "
            "driver's maintainers."
        ] * bool(set(faulty) - hardware)
        output.line(
            f"The device has faults in: {', '.join(faulty)}. {' '.join(remedies)}", "bold red"
        )
