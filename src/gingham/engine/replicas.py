"""Now and then, compares the results of which every device should hold the same copy.

Data parallelism gives each device a copy of the weights, so the copies are a check that costs
little. Devices swap digests, and whole copies only if those differ. Copies that are merely rounded
apart are made equal. Otherwise the device with the weightiest `Suspicion` against it takes
another's values.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gingham.base.dtypes import U8, Array, float_info, is_float
from gingham.base.messages import say_once
from gingham.checks.containment import contained
from gingham.engine.engine import Engine
from gingham.engine.job import Mailbox
from gingham.graph.nodes import Exchange, Graph, Node
from gingham.runtime.executable import Executable
from gingham.runtime.memory import Allocation
from gingham.runtime.report import finding

PERIOD = 256
DRIFT = 1e-3
"""Different makes round differently. Copies this near to each other, for their size, are no fault."""

Work = dict[Executable, tuple[list[Allocation], list[Allocation]]]
"""The latest arguments and results of each stage."""


@dataclass(frozen=True)
class Participant:
    """One of the devices that compare."""

    engine: Engine
    mailbox: Mailbox
    place: int
    work: Work

    def tell_all(self, what: str, content: Any) -> list[Any]:
        """What every device has to say."""
        everyone = range(len(self.mailbox.devices))
        others = [n for n in everyone if n != self.place]
        heard = self.mailbox.swap(self.place, what, dict.fromkeys(others, content), others)
        return [heard.get(n, content) for n in everyone]

    def fetch(self, allocation: Allocation, like: Node) -> Array:
        return self.engine.fetch(allocation, like.dtype, like.size)


class Suspicion(NamedTuple):
    """What speaks against a device, the weightiest first."""

    outvoted: bool
    fails_an_audit: bool
    alone_not_finite: bool
    has_had_faults: bool


REASONS = (
    "it is outvoted",
    "its results change under audit",
    "only its copy has a NaN or an infinity",
    "it has had faults before",
)


class Replicas:
    def __init__(
        self, name: str, graph: Graph, arguments: Sequence[int], results: Sequence[int]
    ) -> None:
        """`arguments` and `results` are those that are declared to be replicated."""
        self.name, self.graph, self.arguments = name, graph, arguments
        varying = _varying(graph, arguments)
        self.results = [n for n in results if graph.results[n] not in varying]
        self._last_compared: dict[int, int] = {}
        self._given_unequal = False

    def is_due(self, call: int) -> bool:
        due = call.bit_count() == 1 or call % PERIOD == 0
        return due and bool(self.results) and not self._given_unequal

    def compare(
        self,
        participant: Participant,
        call: int,
        arguments: list[Allocation],
        results: list[Allocation],
    ) -> list[Allocation]:
        """The results, made equal on all devices. Each device comes to the same verdict."""
        checked, report = participant.engine.device.checked, participant.engine.report
        nodes, results = self.graph.results, list(results)

        def digest_all() -> dict[int, bytes]:
            return {
                n: _digest(participant.fetch(results[n], nodes[n])) for n in self.results if checked
            }

        own = contained(digest_all, report) or {}
        digests = participant.tell_all(f"the comparison of {self.name}", own)
        last = self._last_compared.get(participant.place, 0)
        self._last_compared[participant.place] = call
        unequal = [n for n in own if all(digests) and any(x[n] != own[n] for x in digests)]
        if not unequal:
            return results
        report.counts["replicas made equal"] += 1
        copies = participant.tell_all(
            "its copies", [participant.fetch(results[n], nodes[n]) for n in unequal]
        )
        agree = contained(lambda: [[all(map(_near, a, b)) for b in copies] for a in copies], report)
        if agree is None:
            return results
        trusted = 0
        if not all(agree[0]):
            if call == 1 and self._arguments_differ(participant, arguments):
                return results
            trusted = self._judge(participant, copies, agree, f"call {call} of {self.name}", last)
        if participant.place != trusted:
            for number, values in zip(unequal, copies[trusted], strict=True):
                results[number] = participant.engine.upload(values)
        return results

    def _arguments_differ(self, participant: Participant, arguments: list[Allocation]) -> bool:
        given = [participant.fetch(arguments[n], self.graph.parameters[n]) for n in self.arguments]
        first, *others = participant.tell_all("its arguments", given)
        if differ := not all(all(map(_near, first, other)) for other in others):
            say_once(
                f"the devices got different values for an argument of {self.name} that is declared "
                "replicated. Give every process the same seed and the same weights."
            )
            self._given_unequal = True
        return differ

    def _judge(
        self,
        participant: Participant,
        copies: list[list[Array]],
        agree: list[list[bool]],
        when: str,
        last: int,
    ) -> int:
        """Reports who went wrong, and returns whom to trust."""
        engine, here, report = participant.engine, participant.place, participant.engine.report
        finite = [all(np.isfinite(x).all() for x in arrays) for arrays in copies]
        own = Suspicion(
            sum(agree[here]) < max(map(sum, agree)),
            not all(engine.stands_audit(x, *values) for x, values in participant.work.items()),
            any(finite) and not finite[here],
            any(x.blame == "device" and x.device == report.device for x in report.findings),
        )
        name = f"{engine.device.info.name} ({report.device})"
        suspicions, names = zip(*participant.tell_all("its verdict", (own, name)), strict=True)
        trusted: int = suspicions.index(min(suspicions))
        if agree[trusted][here]:
            return trusted
        since = f"They agreed after call {last}" if last else "They were not compared before"
        text = f"after {when}, {name} held other values than {names[trusted]}. "
        if own == suspicions[trusted]:
            text += "Nothing shows which of the two went wrong. "
        else:
            reasons = zip(REASONS, own, suspicions[trusted], strict=True)
            text += f"The fault is the former's: {next(x for x, a, b in reasons if a > b)}. "
        text += (
            f"Both go on from the latter's values. {since}; to be safe, restart from a checkpoint "
            "of that time."
        )
        place = filter(None, (self.graph.results[n].location for n in self.results))
        report.add(finding("wrong-result", list(place)[:1], "another replica's values", text))
        return trusted


def _varying(graph: Graph, replicated: Sequence[int]) -> set[Node]:
    """What may rightly differ among devices, whatever a `shard_map` has declared."""
    varying = set(graph.parameters) - {graph.parameters[n] for n in replicated}
    for node in graph.nodes:
        shared = isinstance(node.op, Exchange) and len(set(node.op.routes)) == 1
        loops_over_exchanges = any(
            isinstance(x.op, Exchange) for region in node.regions for x in region.nodes
        )
        if not (shared or loops_over_exchanges) and not varying.isdisjoint(node.operands):
            varying.add(node)
    return varying


def _digest(values: Array) -> bytes:
    return hashlib.sha256(values.view(U8).data).digest()


def _near(a: Array, b: Array) -> bool:
    if not is_float(a.dtype):
        return bool(np.array_equal(a, b))
    drift = max(DRIFT, 4 * float(float_info(a.dtype).eps))
    a, b = a.astype(np.float64), b.astype(np.float64)
    sizes = np.abs(a[np.isfinite(a)])
    return bool(np.allclose(a, b, drift, drift * sizes.mean() if sizes.size else 0, equal_nan=True))
