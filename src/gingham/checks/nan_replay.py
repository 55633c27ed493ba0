"""Replays a call under audit, and keeps track of where each NaN and infinity came from."""

from gingham.base.dtypes import is_float
from gingham.checks import blame
from gingham.checks.audit import Audit
from gingham.checks.blame import Evidence, Origin, Origins
from gingham.checks.oracle import tolerance_for
from gingham.graph.location import Argument
from gingham.runtime.executor import Execution
from gingham.runtime.program import HostStep, Launch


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

        def pass_on(step: HostStep) -> None:
            each = (self._origins.get(id(table[x.slot]), {}) for x in step.inputs)
            inherited = {kind: x for origins in each for kind, x in origins.items()}
            self._origins.update({id(table[x.slot]): inherited for x in step.outputs.values()})

        self.audit.prepare_for_all(lenient=False)
        for span in execution.spans(sampled=True, after_host=pass_on):
            for launch in execution.one_by_one(span):
                wanted = (
                    span.notable or self.every_trip or launch.number in self.executable.unaudited
                )
                if wanted or not self._shows_nothing_new(execution, launch):
                    self._look_into(execution, launch, span.notable)

    def _shows_nothing_new(self, execution: Execution, launch: Launch) -> bool:
        """Runs the launch, unless it works in place and so could not be run again."""
        if not set(launch.inputs).isdisjoint(launch.outputs):
            return False
        execution.launch(launch)
        execution.synchronise()
        kinds = [blame.kinds_in(execution.read(x)) for x in launch.outputs]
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
