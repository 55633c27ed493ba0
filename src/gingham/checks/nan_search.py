"""Finds out where a NaN or an infinity in a call's results came from.

The **sentinel** is a word that kernels raise when they store such a value in a result. It does not say
which kernel made it, or why. So the call is replayed under audit, a launch at a time, and each buffer
carries the origin of every kind of value that it holds: `blame` derives a kernel's from those of its
inputs. The audit mends a kernel that is at fault. If the value is still there, the reference computes it
too, and it is the model's.

Masks are infinite on purpose, and `generate` returns one with every token. So an infinity first gets a glance,
which examines only the launches that store one. If no arithmetic has made it, there is nothing to blame.

A model that has diverged gives a NaN in every later call. So once that has been explained, further searches
draw on the patrol's budget.
"""

import contextlib

import numpy as np

from gingham.base.dtypes import U8, is_float
from gingham.checks import blame
from gingham.checks.audit import Audit
from gingham.checks.blame import Cause, Evidence, Origin, Origins
from gingham.checks.explanation import model_finding
from gingham.checks.oracle import tolerance_for
from gingham.checks.records import Records
from gingham.checks.recovery import Recovery
from gingham.checks.transfers import CheckedCopier
from gingham.graph.location import Argument
from gingham.kernels.ir import INFINITY_BITS
from gingham.runtime.device import Device
from gingham.runtime.executable import Call
from gingham.runtime.executor import Execution
from gingham.runtime.program import HostStep, Launch


class NanSearch:
    def __init__(
        self, device: Device, records: Records, recovery: Recovery, copier: CheckedCopier
    ) -> None:
        self._device, self._report, self._copier = device, device.report, copier
        self._records, self._recovery = records, recovery
        self._has_explained_nan = False

    def search(self, call: Call, peak: int) -> None:
        """`peak` is the sentinel's."""
        records, peak = self._records, min(peak, INFINITY_BITS + 1)
        history = records.histories[call.executable]
        known = peak <= history.explained_peak
        if known and not records.strict and records.budget.seconds <= 0:
            return
        with records.budget.spending(free=not known):
            explain = self._explain if peak > INFINITY_BITS or records.strict else self._glance
            if self._recovery.despite_bugs(call, explain).peak:
                history.explained_peak = max(history.explained_peak, peak)
            call.ran_twice = False
            if records.reliability.twice:
                self._recovery.replay(call)

    def note_unrepeated(self, call: Call) -> None:
        self._records.histories[call.executable].put_on_probation(call.number)
        where = f"in or after call {call.number} of {call.executable.name}"
        problem = f"gave a NaN or an infinity that a replay did not, {where}"
        self._recovery.note_difference(call, problem)

    def _glance(self, call: Call) -> Execution:
        replay = NanReplay(self._recovery.audit_of(call), every_trip=False)
        execution = self._recovery.finished(call, replay.glance)
        if execution.peak != INFINITY_BITS or replay.origin or replay.audit.repaired:
            return self._explain(call, replay.audit)
        self._report.counts["calls replayed"] += 1
        return execution

    def _explain(self, call: Call, audit: Audit | None = None) -> Execution:
        replay = NanReplay(audit or self._recovery.audit_of(call), self._records.strict)
        execution = self._recovery.finished(call, replay.run)
        self._report.counts["calls replayed"] += 1
        if not execution.peak and not replay.audit.repaired:
            self.note_unrepeated(call)
        elif execution.peak and (origin := replay.origin):
            if not self._follows_from_an_earlier_finding(replay, origin):
                self._report.add(model_finding(call, origin))
            self._has_explained_nan |= execution.peak > INFINITY_BITS
        return execution

    def _follows_from_an_earlier_finding(self, replay: "NanReplay", origin: Origin) -> bool:
        """Once a NaN has reached the weights, or a copy has been damaged, what comes of it is no news."""
        findings, parameters = self._report.findings, replay.audit.program.parameters
        if origin.cause != Cause.GIVEN:
            return replay.given_non_finite and any(x.blame == "model" for x in findings)
        if self._has_explained_nan:
            return True
        if origin.holder and origin.holder.slot < len(parameters):
            # The NaN may be the work of an upload that went unchecked.
            size = parameters[origin.holder.slot].nbytes
            with contextlib.suppress(MemoryError):
                self._copier.check_next_upload(size)
                self._device.upload(np.zeros(size, U8))
        return any(x.details.get("unchecked_copies") for x in findings)


class NanReplay:
    def __init__(self, audit: Audit, every_trip: bool) -> None:
        self.audit, self.executable, self.every_trip = audit, audit.executable, every_trip
        self.given_non_finite = False
        self._origins: dict[int, Origins] = {}
        """By the identity of the buffer, since loops move buffers between slots."""
        self._last: dict[int, list[Origins]] = {}
        """For each launch, when it was last looked into."""

    def run(self, execution: Execution) -> None:
        program, table = execution.program, execution.table
        self._origins, self._last = {}, {}
        for array in program.parameters:
            if is_float(array.dtype):
                found = blame.given(array.slot, execution.read(array))
                self.given_non_finite |= bool(found)
                # Else an earlier stage has made it.
                if isinstance(program.side.parameter(array.slot), Argument):
                    self._origins.setdefault(id(table[array.slot]), found)
        for slot, values in program.constants.items():
            if values.size > 1:
                self._origins[id(table[slot])] = blame.given(slot, values)
        self._replay(execution, thoroughly=True)

    def glance(self, execution: Execution) -> None:
        self._origins, self._last = {}, {}
        self._replay(execution, thoroughly=False)

    def _replay(self, execution: Execution, thoroughly: bool) -> None:
        table = execution.table

        def pass_on(step: HostStep) -> None:
            each = (self._origins.get(id(table[x.slot]), {}) for x in step.inputs)
            inherited = {kind: x for origins in each for kind, x in origins.items()}
            self._origins.update({id(table[x.slot]): inherited for x in step.outputs.values()})

        self.audit.prepare_for_all(lenient=False)
        with self.audit.staged_for(self.audit.program.launches if thoroughly else ()):
            for span in execution.spans(sampled=True, after_host=pass_on):
                for launch in execution.one_by_one(span):
                    is_new = launch.number in self.executable.unaudited
                    wanted = thoroughly and (span.notable or self.every_trip or is_new)
                    if wanted or not self._shows_nothing_new(execution, launch):
                        self._look_into(execution, launch, span.notable)

    def _shows_nothing_new(self, execution: Execution, launch: Launch) -> bool:
        """Runs the launch, unless it works in place and so could not be run again."""
        if not set(launch.inputs).isdisjoint(launch.outputs):
            return False
        execution.launch(launch)
        execution.synchronise()
        kinds = [
            blame.kinds_in(execution.read(x)) if is_float(x.dtype) else {} for x in launch.outputs
        ]
        last = self._last.get(launch.number, [{}] * len(kinds))
        if not all(new.keys() <= old.keys() for new, old in zip(kinds, last, strict=True)):
            return False
        for array, new, old in zip(launch.outputs, kinds, last, strict=True):
            self._origins[id(execution.table[array.slot])] = {kind: old[kind] for kind in new}
        return True

    def _look_into(self, execution: Execution, launch: Launch, notable: bool) -> None:
        trial, table = self.audit.examine(execution, launch, notable), execution.table
        kernel = self.executable.kernels[launch.number]
        outputs = trial.outputs if kernel else list(map(execution.read, launch.outputs))
        upstream = [self._origins.get(id(table[x.slot]), {}) for x in launch.inputs]
        tolerance = tolerance_for(execution.device, kernel, worst_case=True)
        found = blame.explain(Evidence(trial.fragment, trial.inputs, upstream, tolerance), outputs)
        self._last[launch.number] = found
        self._origins.update(zip((id(table[x.slot]) for x in launch.outputs), found, strict=True))

    @property
    def origin(self) -> Origin | None:
        """The earliest of those that reached a result."""
        call, intermediates = self.audit.call, self.executable.intermediates
        found = (
            x
            for slot, result in enumerate(call.fresh, len(call.arguments))
            for x in self._origins.get(id(result.buffer), {}).values()
            if x and x.is_news and (x.result == "nan" or slot not in intermediates)
        )
        return min(found, key=lambda origin: origin.age, default=None)
