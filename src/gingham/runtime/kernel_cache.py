"""From fragments to loaded kernels: generated once each, built in batches, and kept in the `kernel_store`.

With enough workers, a program's new kernels are **ordered** from them, and the caller is free until it needs
them. Whatever they do not deliver is generated here, and only built there.
"""

import contextlib
import itertools
import math
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import AsyncResult
from typing import Any, NamedTuple

from gingham.base.dtypes import I32, U32
from gingham.base.errors import GinghamError
from gingham.base.files import Quota
from gingham.base.interruptions import is_quitting
from gingham.base.messages import say_once
from gingham.base.progress import showing
from gingham.base.settings import Settings
from gingham.base.target import ceil_div
from gingham.base.threads import in_threads
from gingham.devices.driver import BuildError, KernelDriver
from gingham.graph.fragment import Fragment
from gingham.graph.index import ZERO, Var
from gingham.kernels import ir
from gingham.kernels.builder import Builder
from gingham.kernels.variant import Variant, Workaround
from gingham.runtime.building import Entry, build
from gingham.runtime.compiled_kernel import CompiledKernel, order_for
from gingham.runtime.kernel_files import KernelFiles
from gingham.runtime.kernel_store import KernelStore
from gingham.runtime.rendering import generate_and_build, generated
from gingham.runtime.worker_pool import WorkerPool

BATCH_BYTES, BATCH_KERNELS, MANY_KERNELS = 60_000, 8, 24
SLOW_BUILD = 40
"""Seconds."""
Name = tuple[str, Variant]
Progress = Callable[[int, int], None]


class Request(NamedTuple):
    key: str
    """That of the fragment as it will run, with or without the sentinel."""
    variant: Variant
    fragment: Callable[[], Fragment]
    """Called only if the kernel must be generated."""


class _Ordered(NamedTuple):
    batch: Sequence[Request]
    delivery: "AsyncResult[Any]"


class KernelCache:
    def __init__(self, driver: KernelDriver, settings: Settings, quota: Quota) -> None:
        self.driver = driver
        self._checked = settings.check != "off"
        self._store = KernelStore(settings.cache_dir, quota, driver.info, self._checked)
        self._kernels = weakref.WeakValueDictionary[Name, CompiledKernel]()
        self._generic: dict[str, Any] = {}
        """Loaded programs by the name of a generic kernel, which outlives any one size."""
        self._own: dict[str, CompiledKernel] = {}
        self.workers = WorkerPool(driver.info, settings.build_timeout)
        self.files = KernelFiles(settings, driver)

    def request(self, fragment: Fragment, variant: Variant) -> Request:
        fragment = fragment.general or fragment
        return Request(
            (fragment if self._checked else fragment.unwatched).key, variant, lambda: fragment
        )

    def build(self, wanted: Sequence[Request]) -> list[CompiledKernel]:
        """Of a batch that fails, only the first culprit is found: its repair may mend the others."""
        try:
            self.order(wanted)
            with showing("compiling kernels") as progress:
                return self._build(wanted, progress)
        except BaseException:
            self.workers.close()
            raise

    def own(self, name: str, write: Callable[[], ir.Kernel]) -> CompiledKernel:
        """A kernel of gingham's own, which belongs to no fragment. Raises BuildError."""
        if name not in self._own:
            if not self._load_cached(kernel := self._standalone(name, write()), {}):
                self._build_alone(kernel)
            self._own[name] = kernel
        return self._own[name]

    def _standalone(self, name: str, code: ir.Kernel) -> CompiledKernel:
        # Blank buffers of any size will do for its trial, unless it spans several bindings.
        span, dialect = max(x.nbytes for x in code.arguments), self.driver.info.target.dialect
        largest = span if dialect.bindings_for(span) > 1 else 0
        entry = Entry(name, code.item.extent, 0, len(code.arguments), code.status, largest)
        return CompiledKernel(Variant(), entry, 1, self.driver.render(code, name), False)

    def compiler_works(self) -> bool:
        """Whether the simplest kernel builds and loads, under a name that no driver's cache has seen."""
        k, word = Builder(I32), ir.Buffer("word", U32, 1, writable=True)
        k.store(word, ZERO, k.literal(1, U32))
        code = ir.Kernel([word], [], Var("group", 1), Var("item", 1), I32, k.body, False)
        with contextlib.suppress(BuildError):
            self._build_alone(self._standalone(f"control_{uuid.uuid4().hex}", code))
            return True
        return False

    def builds_after_all(self, kernel: CompiledKernel) -> bool:
        with contextlib.suppress(BuildError):
            self._build_alone(kernel)
            kernel.failure = None
        return not kernel.failure

    def order(self, wanted: Sequence[Request]) -> None:
        """Returns at once."""
        plain = (x for x in wanted if not (x.variant.generic or self.files.in_use))
        missing = {x[:2]: x for x in plain if x[:2] not in self.workers.orders and not self._has(x)}
        if len(missing) >= MANY_KERNELS:
            self.workers.muster()
        if not self.workers.is_mustered:
            return
        optimised = [x for x in missing.values() if Workaround.NO_OPTIMISATION not in x.variant]
        count = max(self.workers.size, ceil_div(len(optimised), BATCH_KERNELS))
        for batch in filter(None, (optimised[n::count] for n in range(count))):
            job = [(x.key, x.variant, self._fragment(x)) for x in batch]
            delivery = self.workers.start(generate_and_build, job, self._checked, self._store)
            self.workers.orders |= dict.fromkeys([x[:2] for x in batch], _Ordered(batch, delivery))

    def _has(self, request: Request) -> bool:
        return request[:2] in self._kernels or self._store.has_source(*request[:2])

    def _delivered(
        self, wanted: Sequence[Request], progress: Progress
    ) -> dict[Name, CompiledKernel]:
        orders = [
            *{id(x): x for y in wanted if (x := self.workers.orders.pop(y[:2], None))}.values()
        ]
        kernels: dict[Name, CompiledKernel] = {}
        for batch, delivery in self._in_turn(orders, progress):
            with contextlib.suppress(BuildError):  # It will fail again, and then show why.
                made, built, binary = delivery.get()
                if built:
                    self._install(built, binary, keeps=False)
                kernels.update(zip([x[:2] for x in batch], made, strict=True))
        programs = {id(x.program): x.program for x in kernels.values() if x.program}
        with contextlib.suppress(BuildError):  # So will this, at the kernel's first use.
            in_threads(self.driver.finish_loading, programs.values())
        return kernels

    def _build(self, wanted: Sequence[Request], progress: Progress) -> list[CompiledKernel]:
        kernels = self._delivered(wanted, progress)
        programs: dict[str, Any] = {}
        orders: list[_Ordered] = []
        waiting: dict[bool, list[Request]] = {False: [], True: []}

        def built(batch: Sequence[Request]) -> list[CompiledKernel]:
            return [kernels[x[:2]] for x in batch]

        def start(batch: list[Request]) -> None:
            orders.append(_Ordered(batch, self.workers.start(build, order_for(built(batch)))))

        for name, request in {x[:2]: x for x in wanted}.items():
            kernel = kernels.get(name) or self._stored(request) or self._generated(request)
            kernels[name] = self._kernels[name] = kernel
            kernel.program = kernel.program or self._generic.get(kernel.entry.name)
            if not (kernel.program or kernel.failure or self._load_cached(kernel, programs)):
                progress(0, len(kernels))
                (batch := waiting[kernel.is_optimised]).append(request)
                if sum(len(x.source) for x in built(batch)) > BATCH_BYTES:
                    start(batch)
                    waiting[kernel.is_optimised] = []
        for batch in filter(None, waiting.values()):
            start(batch)
        failed = []
        for order in self._in_turn(orders, progress):
            try:
                self._install(built(order.batch), order.delivery.get())
            except BuildError as error:
                failed.append((built(order.batch), error))
        any(itertools.starmap(self._find_culprit, failed))
        self._generic |= {x.entry.name: x.program for x in kernels.values() if x.entry.constants}
        return built(wanted)

    def _in_turn(self, orders: Sequence[_Ordered], progress: Progress) -> Iterator[_Ordered]:
        """Each once it is ready."""
        began_at_exit, total = is_quitting(), sum(len(x.batch) for x in orders)
        for order in orders:
            overdue = time.monotonic() + SLOW_BUILD
            while not order.delivery.ready():
                # JAX compiles on a thread that hears no Ctrl-C.
                if is_quitting() and not began_at_exit:
                    raise GinghamError("The program ended during a build.")
                if time.monotonic() > overdue:
                    overdue = math.inf
                    self._mention_delay(order.batch[0], len(order.batch) - 1)
                progress(sum(len(x.batch) for x in orders if x.delivery.ready()), total)
                order.delivery.wait(0.2)
            yield order

    def _mention_delay(self, request: Request, others: int) -> None:
        company = f" and {others} more" * bool(others)
        say_once(
            f"{self.driver.info.name} has taken {SLOW_BUILD} s to build and try the kernel for "
            f"{request.fragment().locations()[0]}{company}. It may have hung. Press Ctrl-C to stop, "
            "or wait for GINGHAM_BUILD_TIMEOUT, after which gingham tries other kernels."
        )

    def _find_culprit(self, batch: Sequence[CompiledKernel], reason: BuildError) -> bool:
        for kernel in batch:
            try:
                if len(batch) == 1:
                    raise reason
                self._build_alone(kernel)
            except BuildError as error:
                kernel.failure = str(error)
                return True
        return False

    def _fragment(self, request: Request) -> Fragment:
        return request.fragment() if self._checked else request.fragment().unwatched

    def _stored(self, request: Request) -> CompiledKernel | None:
        if (kernel := self._kernels.get(request[:2])) or self.files.in_use:
            return kernel
        return self._store.source(*request[:2])

    def _generated(self, request: Request) -> CompiledKernel:
        fragment = self._fragment(request)
        kernel = generated(self.driver, fragment, request.variant, self._checked)
        self.files.load_or_dump(fragment, kernel)
        if not self.files.in_use:
            self._store.add_source(request.key, kernel)
        return kernel

    def _load_cached(self, kernel: CompiledKernel, programs: dict[str, Any]) -> bool:
        if (batch := self._store.batch_of(kernel)) is None:
            return False
        if batch not in programs:
            binary = self._store.binary(batch)
            try:
                programs[batch] = binary and self.driver.load(binary, kernel.is_optimised)
            except BuildError:
                programs[batch] = None
        kernel.program = programs[batch] or None
        return kernel.program is not None

    def _build_alone(self, kernel: CompiledKernel) -> None:
        self._install([kernel], self.workers.run(build, order_for([kernel])))

    def _install(self, batch: Sequence[CompiledKernel], binary: bytes, keeps: bool = True) -> None:
        order = order_for(batch)
        try:
            program = self.driver.load(binary, order.optimise)
        except BuildError:
            # Not every driver takes its own binaries back. The source is now known to be safe.
            program = self.driver.compile(order.sources, order.optimise)
        else:
            if keeps:
                self._store.add_binary(batch, binary)
        for kernel in batch:
            kernel.program = program
