"""From a fragment to its kernel's source, in this process or in a worker."""

from collections.abc import Sequence
from typing import NamedTuple

from gingham.base.files import digest
from gingham.base.garbage import uncollected
from gingham.devices.driver import KernelDriver
from gingham.graph.fragment import Fragment
from gingham.graph.sizes import typical
from gingham.kernels import ir
from gingham.kernels.generate import generate
from gingham.kernels.variant import Variant
from gingham.runtime.building import Entry, build
from gingham.runtime.compiled_kernel import CompiledKernel, order_for
from gingham.runtime.kernel_store import KernelStore


class Delivery(NamedTuple):
    kernels: list[CompiledKernel]
    built: list[CompiledKernel]
    """Those that were not in the store already."""
    binary: bytes


def generate_and_build(
    driver: KernelDriver,
    wanted: Sequence[tuple[str, Variant, Fragment]],
    checked: bool,
    store: KernelStore,
) -> Delivery:
    """All of a batch's way, in a worker."""
    kernels = []
    for key, variant, fragment in wanted:
        kernels.append(kernel := generated(driver, fragment, variant, checked))
        store.add_source(key, kernel)
    if not (new := [x for x in kernels if not store.batch_of(x)]):
        return Delivery(kernels, [], b"")
    store.add_binary(new, binary := build(driver, order_for(new)))
    return Delivery(kernels, new, binary)


@uncollected()
def generated(
    driver: KernelDriver, fragment: Fragment, variant: Variant, checked: bool
) -> CompiledKernel:
    code = generate(fragment, driver.info.target, variant, checked)
    return rendered(driver, fragment, variant, code)


def rendered(
    driver: KernelDriver, fragment: Fragment, variant: Variant, code: ir.Kernel
) -> CompiledKernel:
    kind = fragment.parts[0].kind
    identity = [driver.render(code, kind)] if code.constants else [fragment.key, variant]
    name = f"{kind}_{digest(*identity)[:12]}"
    inputs, outputs = len(fragment.arguments) - len(fragment.outputs), len(fragment.outputs)
    largest = max(typical(node.nbytes) for node in fragment.arguments)
    entry = Entry(name, code.item.extent, inputs, outputs, code.status, largest, code.constants)
    has_barriers = bool(code.locals or code.subgroup)
    return CompiledKernel(
        variant, entry, code.group.extent, driver.render(code, name), has_barriers
    )
