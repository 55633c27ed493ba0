"""A program on several devices. Each runs its stages on a thread, and swaps arrays between them."""

import functools
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from gingham.base.dtypes import U8, U32, Array
from gingham.base.forks import claim_drivers
from gingham.base.threads import LastingPool
from gingham.engine import local, replicas
from gingham.engine.engine import Engine
from gingham.engine.job import AbandonedError, Mailbox
from gingham.graph.nodes import Exchange, Graph, Node, Result, Route, While
from gingham.passes.simplify import simplify
from gingham.passes.stages import Communication, Compute, StagedGraph, cut_into_stages
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.planning import compile_graph

_one_at_a_time = threading.RLock()


class MultiDeviceProgram:
    def __init__(
        self,
        graph: Graph,
        name: str,
        devices: Sequence[int],
        replicated_arguments: Sequence[int],
        replicated_results: Sequence[int],
    ) -> None:
        """The graph's last parameter is the device's place in `devices`."""
        self.name, self.devices, self.calls = name, devices, 0
        self.staged = cut_into_stages(simplify(graph))
        own = local.job.own
        self.engines = {n: local.engine_of(x) for n, x in enumerate(devices) if x in own}
        self.places = {n: x.upload(np.array([n], U32)) for n, x in self.engines.items()}
        self.replicas = replicas.Replicas(
            name, self.staged.graph, replicated_arguments, replicated_results
        )
        self.executables: dict[tuple[Compute, int], Executable] = {}
        for stage in _computations(self.staged):
            programs = {}
            for place, engine in self.engines.items():
                if (target := engine.device.info.target) not in programs:
                    programs[target] = compile_graph(stage.graph, name, target)
                self.executables[stage, place] = engine.load(programs[target])

    def call(self, arguments: Sequence[Sequence[Allocation]]) -> list[list[Allocation]]:
        """Both are by this process's devices."""
        claim_drivers()
        with _one_at_a_time:
            self.calls += 1
            mailbox = Mailbox(local.job, self.devices)
            shares = map(functools.partial(_Share, self, mailbox), self.engines, arguments)
            first, *others = shares
            pending = [_threads().apply_async(share.run) for share in others]
            try:
                results = [first.run(), *(x.get() for x in pending)]
            except BaseException:
                mailbox.abandon()
                raise
            finally:
                for share in pending:
                    share.wait()
            return results


@functools.cache
def _threads() -> LastingPool:
    return LastingPool(len(local.job.own))


def _computations(staged: StagedGraph) -> Iterator[Compute]:
    for stage in staged.stages:
        if isinstance(stage, Compute):
            yield stage
        else:
            for region in stage.regions:
                yield from _computations(region)


class _Share:
    """One device's part in one call."""

    def __init__(
        self,
        program: MultiDeviceProgram,
        mailbox: Mailbox,
        place: int,
        arguments: Sequence[Allocation],
    ) -> None:
        self.program, self.mailbox, self.place, self.arguments = program, mailbox, place, arguments
        self.engine: Engine = program.engines[place]
        self.compared = self.engine.device.checked and program.replicas.is_due(program.calls)
        self.work: replicas.Work = {}

    def run(self) -> list[Allocation]:
        program, arguments = self.program, [*self.arguments, self.program.places[self.place]]
        try:
            results = self._run(program.staged, arguments)
            if program.replicas.is_due(program.calls):
                participant = replicas.Participant(self.engine, self.mailbox, self.place, self.work)
                return program.replicas.compare(participant, program.calls, arguments, results)
        except AbandonedError:
            return []
        except BaseException:
            self.mailbox.abandon()
            raise
        return results

    def _run(self, staged: StagedGraph, arguments: Sequence[Allocation]) -> list[Allocation]:
        values = dict(zip(staged.graph.parameters, arguments, strict=True))
        uses = Counter(x for stage in staged.stages for x in stage.inputs)
        uses.update(staged.graph.results)
        for stage in staged.stages:
            if isinstance(stage, Compute):
                executable = self.program.executables[stage, self.place]
                inputs = [values[x] for x in stage.inputs]
                outputs = self.engine.call(executable, inputs)
                values.update(zip(stage.outputs, outputs, strict=True))
                if self.compared:
                    self.work[executable] = inputs, outputs
            else:
                made = (
                    self._steer(stage, values)
                    if stage.regions
                    else self._communicate(stage, values)
                )
                values.update(zip(stage.results, made, strict=True))
            uses.subtract(stage.inputs)
            for node in stage.inputs:
                if not uses[node]:
                    values.pop(node, None)
        return [values[x] for x in staged.graph.results]

    def _communicate(
        self, communication: Communication, values: dict[Node, Allocation]
    ) -> list[Allocation]:
        """All that one device has for another goes in one message."""
        here = self.place
        outgoing: dict[int, list[Array]] = defaultdict(list)
        fetch = functools.cache(lambda node: self.engine.fetch(values[node], U8, node.nbytes))
        wanted = list(map(_origins, communication.results))
        for exchange, routes in wanted:
            for target, (source, operand) in enumerate(routes):
                if source == here != target:
                    outgoing[target].append(fetch(exchange.operands[operand]))
        sources = sorted({routes[here].source for _, routes in wanted} - {here})
        subject = (
            f"{self.program.name}, exchanging {[x.nbytes for x in communication.results]} bytes"
        )
        received = self.mailbox.swap(here, subject, outgoing, sources)
        return [
            values[exchange.operands[routes[here].operand]]
            if routes[here].source == here
            else self.engine.upload(received[routes[here].source].pop(0))
            for exchange, routes in wanted
        ]

    def _steer(
        self, communication: Communication, values: dict[Node, Allocation]
    ) -> list[Allocation]:
        """A loop or a branch."""
        (node,), regions = communication.nodes, communication.regions
        state = [values[x] for x in node.operands]

        def number(allocation: Allocation, like: Node) -> int:
            return int(self.engine.fetch(allocation, like.dtype, 1)[0])

        if isinstance(op := node.op, While):
            for _ in itertools.count() if op.trips is None else range(op.trips):
                if op.trips is None:
                    if not number(self._run(regions[0], state)[0], op.condition.results[0]):
                        break
                state[: len(op.body.results)] = self._run(regions[1], state)
        else:
            chosen = number(state[0], node.operands[0])
            state = self._run(regions[chosen if 0 <= chosen < len(regions) else -1], state[1:])
        return [state[x.op.number] for x in communication.results if isinstance(x.op, Result)]


def _origins(result: Node) -> tuple[Node, list[Route]]:
    """The exchange, and for each device where it gets this result."""
    (exchange,) = result.operands
    assert isinstance(exchange.op, Exchange) and isinstance(result.op, Result)
    return exchange, [routes[result.op.number] for routes in exchange.op.routes]
