"""Puts passing trouble at each moment of a small run, and says where gingham handles it wrongly.

    python -m tests.campaigns.troubles refusal|shortage|reset|flip|loss on|twice|strict|off [STRIDE]

A moment is one request to the driver, so they span the probes, audits, patrols, twins and copies. The
run must end with the CPU's result, or for a reset with its error, and nothing may be remembered. Only
`twice` promises the right result after a flip. A lost launch must not be taken for anything worse.
"""

import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gingham.base.errors import DeviceFullError, DeviceLostError, GinghamError
from gingham.checks.repairer import RUN_AGAIN
from gingham.runtime.report import FAILED_CHECKS
from tests.helpers.faulty_driver import around_launches, change_word, is_a_scan, losing_launches
from tests.helpers.harness import using_engine

REQUESTS = ("allocate", "write", "read", "read_later", "copy", "fill", "fence", "bind")
START, STEPS = np.arange(64, dtype=np.float32).reshape(8, 8), 20


def step(x):
    """Its numbers stay whole, so that every platform gives the same."""
    y = jnp.round(jnp.sqrt(x * x)) @ x % 101
    return lax.fori_loop(0, 3, lambda n, y: (y @ y + n) % 103, y)


class Trouble:
    def __init__(self, moment):
        self.moment, self.count, self.errors = moment, itertools.count(), 0
        self.is_armed = self.has_begun = False

    def __call__(self, driver):
        def troubled(method):
            return lambda *arguments: self.meet(driver) or method(*arguments)

        around_launches(lambda _, start, __: troubled(start)())(driver)
        for name in REQUESTS:
            setattr(driver, name, troubled(getattr(driver, name)))

    def meet(self, driver):
        if self.is_armed:
            self.has_begun |= next(self.count) == self.moment
            if self.has_begun:
                self.strike(driver)

    def is_due(self):
        self.has_begun |= (due := self.is_armed and next(self.count) == self.moment)
        return due

    def explains(self, finding):
        return False

    def pass_after(self, error):
        """Raises the error, unless it is the one that this trouble should cause."""
        raise error


class Refusal(Trouble):
    """One request is refused for memory."""

    def strike(self, driver):
        self.is_armed = False
        raise DeviceFullError


class Shortage(Trouble):
    """All are refused, until the program has been told."""

    def strike(self, driver):
        raise DeviceFullError

    def pass_after(self, error):
        if "Out of device memory" not in str(error) or not self.is_armed:
            raise error
        self.is_armed = False


class Reset(Trouble):
    def strike(self, driver):
        raise DeviceLostError.of("The device")

    def pass_after(self, error):
        raise StopIteration if "was lost" in str(error) and "report" not in str(error) else error


class Loss(Trouble):
    """One launch never runs."""

    def __call__(self, driver):
        losing_launches(self.is_due)(driver)

    def explains(self, finding):
        return (finding.kind, finding.repair) == ("race", RUN_AGAIN)


class Flip(Trouble):
    """A bit of what one request has written."""

    def __call__(self, driver):
        def flip(buffer, offset=0):
            if self.is_due():
                change_word(driver, buffer, offset // 4 * 4, lambda word: word ^ 1 << 30)

        def after(name, damage):
            method = getattr(driver, name)
            setattr(driver, name, lambda *given: (x := method(*given), damage(x, *given))[0])

        def flip_on_host(fence, _, data, *__):
            if self.is_due():
                fence and fence.wait()
                data[self.moment % data.size] ^= 0x40

        around_launches(lambda _, start, x: (start(), is_a_scan(x) or flip(x[-2])))(driver)
        after("write", lambda _, buffer, data, offset=0, *__: flip(buffer, offset))
        after("fill", lambda _, buffer, byte, offset, size: flip(buffer, offset))
        after("copy", lambda _, source, target, size: flip(target))
        after("read", flip_on_host)
        after("read_later", flip_on_host)

    def explains(self, finding):
        return finding.blame == "device"


TROUBLES = {x.__name__.lower(): x for x in (Refusal, Shortage, Reset, Loss, Flip)}


def train(trouble, engine, may_harm):
    def retried(action):
        try:
            return action()
        except (jax.errors.JaxRuntimeError, ValueError, GinghamError) as error:
            trouble.errors += 1
            trouble.pass_after(error)
        return action()

    device, jitted, seen = jax.devices("gingham")[0], jax.jit(step), []
    logged = jax.jit(lambda x: jax.debug.callback(seen.append, x[1, 1]) or x.T)
    x = retried(lambda: jax.device_put(START, device))
    for number in range(STEPS):
        x = retried(lambda x=x: jitted(x))
        if number % 6 == 5:
            retried(x.block_until_ready)
    for _ in range(2):
        x = retried(lambda x=x: logged(x))
    retried(engine.settle)
    # A call that ends in an error may have fired its callback, and the program then makes it anew.
    # One that was handed a damaged value fires again with the right one.
    corrections = len(set(map(float, seen))) - 1 if may_harm else 0
    assert 2 <= len(seen) <= 2 + trouble.errors + corrections, "a callback fired again"
    assert engine.report.counts["calls audited"] >= 2 * engine.device.checked, "no audit"
    return retried(lambda: np.asarray(x))


def live_through(trouble, check, folder):
    """Raises if it is handled wrongly. Only binaries last from one run to the next."""
    shutil.rmtree(folder / "repairs", ignore_errors=True)
    may_harm = isinstance(trouble, Flip) and check != "twice"
    with using_engine("cpu", trouble, check=check, cache_dir=folder) as engine:
        if engine.device.checked:  # Patrols would seldom be due in so short a run.
            engine.dispatcher._records.budget.share = 1e6
        trouble.is_armed, expected = True, START
        for _ in range(STEPS):
            expected = jax.jit(step)(expected)
        try:
            result = train(trouble, engine, may_harm)
            assert np.array_equal(result, expected) or may_harm, "a wrong result"
        except StopIteration:
            pass
        trouble.is_armed = False
    for finding in engine.report.findings:
        assert trouble.explains(finding), finding.message
    assert not engine.report.counts[FAILED_CHECKS], "a check broke"
    assert not list(folder.glob("repairs/*/repairs.json")), "a repair was stored"


def main(name, check, stride="1"):
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for moment in itertools.count(0, int(stride)):
            try:
                live_through(trouble := TROUBLES[name](moment), check, Path(folder))
            except Exception as error:
                failures += 1
                print(f"At {moment}: {type(error).__name__}: {error}", flush=True)
            if not trouble.has_begun:
                print(f"{failures} of {moment // int(stride)} moments were handled wrongly.")
                return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
