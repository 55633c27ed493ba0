"""`make test-vendors`: compiles the benchmarks' default kernels for cards that are not here.

    make test-vendors CARDS='"RX 580" M1'

It fails if a kernel spills registers, or if a contraction starves an RX 580 without a reason.
"""

import functools
import sys
from collections import Counter
from collections.abc import Iterator

from capture import module_of, training_step  # isort: skip
import everyday
from compilers import Metal, Ocloc, Radv, Usage

from gingham.base.target import Target, ceil_div
from gingham.cli.models import MODELS
from gingham.devices.discovery import choose
from gingham.devices.driver import Kind
from gingham.frontends.stablehlo.importer import import_module
from gingham.frontends.stablehlo.mlir import parse_module
from gingham.graph.fragment import Fragment
from gingham.kernels.generate import generate
from gingham.kernels.ir import Kernel, OnMatrices, walk
from gingham.kernels.variant import Variant
from gingham.runtime.planning import compile_graph

CARDS = {
    "RX 580": lambda: Radv("polaris10"),
    "RX 6800": lambda: Radv("navi21"),
    "RX 7900 XTX": lambda: Radv("navi31"),
    "HD 520": lambda: Ocloc("skl", 24, Kind.INTEGRATED),
    "Iris Xe": lambda: Ocloc("tgllp", 96, Kind.INTEGRATED),
    "Arc A770": lambda: Ocloc("dg2-g10", 512, Kind.DISCRETE),
    "M1": Metal,
}
LEAST_WAVES, WAVE, SIMDS = 4, 64, 4


@functools.cache
def modules() -> list[bytes]:
    found = [training_step(build(), batch) for build, batch in MODELS.values()]
    for build in everyday.WORKLOADS.values():
        unit = build()
        found.append(module_of(unit, b"jit_train_step" * ("fitting" in unit.__qualname__)))
    return found


def fragments_for(target: Target) -> Iterator[Fragment]:
    for step in modules():
        program = compile_graph(import_module(parse_module(step)).graph, "step", target)
        yield from map(program.fragment, {x.kernel: x for x in program.launches}.values())


def reason_for_few_waves(fragment: Fragment, kernel: Kernel, usage: Usage, target: Target) -> str:
    waves = kernel.group.extent * ceil_div(kernel.item.extent, WAVE)
    if waves <= usage.waves * SIMDS * target.units:
        return "all their groups are resident at once"
    return "attention holds scores as well as totals" * (fragment.parts[0].kind == "attention")


def check(card: str) -> bool:
    target = (compiler := CARDS[card]()).info.target
    fragments = list({x.key: x for x in fragments_for(target)}.values())
    kernels = [generate(x, target, Variant(), checked=True) for x in fragments]
    rows = list(zip(fragments, kernels, compiler.compile(kernels), strict=True))
    spilling = [x for x in rows if x[2].spills]
    products = [x for x in rows if any(part.contraction for part in x[0].parts)]
    few = [x for x in products if card == "RX 580" and x[2].waves < LEAST_WAVES]
    reasons = [reason_for_few_waves(*x, target) for x in few]
    starved = [x for x, reason in zip(few, reasons, strict=True) if not reason]
    for fragment, kernel, usage in spilling + starved:
        shape = f"{kernel.group.extent} groups of {kernel.item.extent}"
        print(f"  {fragment.locations()[0]}, {shape}: {usage}")
    on_units = sum(any(isinstance(x, OnMatrices) for x in walk(y.body)) for y in kernels)
    print(
        f"{card}: {len(rows)} kernels, {len(products)} with contractions, {on_units} on matrix units."
        + f" {len(spilling)} spill." * (card != "M1"),
        *(
            f"{n} have under {LEAST_WAVES} waves, since {x or '?'}."
            for x, n in Counter(reasons).items()
        ),
        flush=True,
    )
    return not (spilling or starved)


def check_routes() -> bool:
    """Debian's packages give an RX 580 three drivers, of which Clover does not work."""
    devices = Radv("polaris10").devices("opencl", "vulkan")
    routes = [choose(devices, x).route for x in ("", "opencl")]
    print(f"Of {', '.join(x.route for x in devices)}, an RX 580 gets {' and then '.join(routes)}.")
    return routes == ["radv", "rusticl"]


if __name__ == "__main__":
    sys.exit(not all([check_routes(), *map(check, sys.argv[1:] or CARDS)]))
