"""Keeps each submission short. A desktop resets a GPU that has not answered for two seconds, and
macOS ends a submission after a few tenths of one."""

from typing import NamedTuple

from gingham.base.target import ceil_div
from gingham.devices.driver import DeviceInfo, Kind

MOST_WORK = {Kind.DISCRETE: 50e9, Kind.INTEGRATED: 10e9, Kind.CPU: 10e9}
"""Operations in one submission. The slowest GPUs of each kind need a fraction of a second for these."""
MOST_WORK_FOR_A_LANE = 4e9 / 128
"""The same, where a card says how large it is. Small dispatches would leave some of it idle."""
SHARE_ON_MACOS = 1 / 4
MOST_LAUNCHES = 1024


def most_work(info: DeviceInfo, counted_units: bool) -> float:
    lanes = info.target.units * info.target.unit.lanes * counted_units
    most = max(MOST_WORK[info.kind], MOST_WORK_FOR_A_LANE * lanes)
    return most * SHARE_ON_MACOS if info.route in ("Metal", "Apple") else most


class Dispatch(NamedTuple):
    first: int
    groups: int
    work: float


def dispatches(groups: int, work: float, most_work: float, most_groups: int) -> list[Dispatch]:
    """A launch with too many groups, or too much work, is several dispatches."""
    step = ceil_div(groups, max(ceil_div(groups, most_groups), int(work / most_work)))
    each = max(work / ceil_div(groups, step), most_work / MOST_LAUNCHES)
    return [Dispatch(x, min(step, groups - x), each) for x in range(0, groups, step)]
