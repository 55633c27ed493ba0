"""From fragments to loaded kernels: generated once each, built in batches, and cached on disk.

The cache has three kinds of entry. A fragment's key and variant lead to a kernel's source, that
source leads to the batch in which it was built, and the batch to the driver's binary. So a warm start
needs no fragment, and a kernel whose source has not changed survives an update of gingham.
"""

import contextlib
import math
import pickle
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import AsyncResult
from typing import Any, NamedTuple

from gingham.base.dtypes import I32, U32
from gingham.base.errors import GinghamError
from gingham.base.files import Cache, Quota, digest, source_digest
from gingham.base.interruptions import is_quitting
from gingham.base.messages import say_once
from gingham.base.progress import showing
from gingham.base.settings import Settings
from gingham.devices.driver import BuildError, KernelDriver
from gingham.graph.fragment import Fragment
from gingham.graph.index import ZERO, Var
from gingham.kernels import ir
from gingham.kernels.builder import Builder
from gingham.kernels.variant import Variant, Workaround
from gingham.runtime.building import Entry, Order, build
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.kernel_files import KernelFiles
from gingham.runtime.rendering import generated
from gingham.runtime.worker_pool import WorkerPool

VERSION = 2
"""Of the binaries' keys. Under version 1, an entry may hold another batch's binary."""
BATCH_BYTES, MANY_KERNELS = 60_000, 24
SLOW_BUILD = 40
"""Seconds."""


class Request(NamedTuple):
    key: str
    """That of the fragment as it will run, with or without the sentinel."""
    variant: Variant
    fragment: Callable[[], Fragment]
    """Called only if the kernel must be generated."""


class KernelCache:
    def __init__(self, driver: KernelDriver, settings: Settings, quota: Quota) -> None:
        self.driver = driver
        self._cache = Cache(settings.cache_dir / "binaries" / digest(driver.info.identity), quota)
        self._checked = settings.check != "off"
        self._kernels: weakref.WeakValueDictionary[tuple[str, Variant], CompiledKernel] = (
            weakref.WeakValueDictionary()
        )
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
        with showing("compiling kernels") as progress:
            return self._build(wanted, progress)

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

    def _build(
        self, wanted: Sequence[Request], progress: Callable[[int, int], None]
    ) -> list[CompiledKernel]:
        began_at_exit = is_quitting()
        kernels: list[CompiledKernel] = []
        seen: set[CompiledKernel] = set()
        programs: dict[bytes, Any] = {}
        batches: list[tuple[list[CompiledKernel], AsyncResult[bytes]]] = []
        waiting: dict[bool, list[CompiledKernel]] = {False: [], True: []}
        share = len(wanted) / self.workers.size if self.workers.is_mustered else math.inf
        try:
            for kernel in self._unbuilt(wanted):
                kernels.append(kernel)
                kernel.program = kernel.program or self._generic.get(kernel.entry.name)
                if (
                    kernel in seen
                    or kernel.program
                    or kernel.failure
                    or self._load_cached(kernel, programs)
                ):
                    continue
                seen.add(kernel)
                progress(0, len(seen))
                batch = waiting[_optimised(kernel)]
                batch.append(kernel)
                if len(batch) >= share or sum(len(x.source) for x in batch) > BATCH_BYTES:
                    batches.append((batch, self.workers.start(build, _order(batch))))
                    waiting[_optimised(kernel)] = []
            batches += [(x, self.workers.start(build, _order(x))) for x in waiting.values() if x]
            failed = []
            for batch, binary in batches:
                overdue = time.monotonic() + SLOW_BUILD
                while not binary.ready():
                    # JAX compiles on a thread that hears no Ctrl-C.
                    if is_quitting() and not began_at_exit:
                        raise GinghamError("The program ended during a build.")
                    if time.monotonic() > overdue:
                        overdue = math.inf
                        self._mention_delay(wanted[kernels.index(batch[0])], len(batch) - 1)
                    progress(sum(len(x) for x, result in batches if result.ready()), len(seen))
                    binary.wait(0.2)
                try:
                    self._install(batch, binary.get())
                except BuildError as error:
                    failed.append((batch, error))
        except BaseException:
            self.workers.close()
            raise
        for batch, reason in failed:
            if self._find_culprit(batch, reason):
                break
        self._generic |= {x.entry.name: x.program for x in kernels if x.entry.constants}
        return kernels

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

    def _unbuilt(self, wanted: Sequence[Request]) -> Iterator[CompiledKernel]:
        """Each as soon as it has its source, so that builds can begin."""
        known = {x[:2]: self._stored(x) for x in wanted}
        missing = {x[:2]: x for x in wanted if not known[x[:2]]}
        if len(missing) >= MANY_KERNELS:
            self.workers.muster()
        shares = self.workers.is_mustered and len(missing) > 1 and not self.files.in_use
        started = {
            name: self.workers.start(generated, self._fragment(x), x.variant, self._checked)
            for name, x in missing.items()
            if shares
        }
        for request in wanted:
            name = request[:2]
            kernel = known[name] or self._generated(request, started.get(name))
            known[name] = self._kernels[name] = kernel
            yield kernel

    def _fragment(self, request: Request) -> Fragment:
        return request.fragment() if self._checked else request.fragment().unwatched

    def _source_key(self, request: Request) -> str:
        target = self.driver.info.target
        return digest(source_digest(), target.key, self._checked, *request[:2]) + ".source"

    def _stored(self, request: Request) -> CompiledKernel | None:
        if (kernel := self._kernels.get(request[:2])) or self.files.in_use:
            return kernel
        stored = self._cache.get(self._source_key(request))
        return CompiledKernel(request.variant, *pickle.loads(stored)) if stored else None

    def _generated(
        self, request: Request, started: "AsyncResult[CompiledKernel] | None"
    ) -> CompiledKernel:
        kernel = None
        with contextlib.suppress(BuildError):  # If it fails here too, the error says why.
            kernel = started.get() if started else None
        if kernel is None:
            fragment = self._fragment(request)
            kernel = generated(self.driver, fragment, request.variant, self._checked)
            self.files.load_or_dump(fragment, kernel)
        if not self.files.in_use:
            parts = kernel.entry, kernel.groups, kernel.source, kernel.has_barriers
            self._cache.put(self._source_key(request), pickle.dumps(parts))
        return kernel

    def _load_cached(self, kernel: CompiledKernel, programs: dict[bytes, Any]) -> bool:
        """A kernel's entry in the cache names the batch whose binary holds it."""
        if (batch := self._cache.get(_cache_key([kernel]) + ".kernel")) is None:
            return False
        if batch not in programs:
            binary = self._cache.get(batch.decode())
            try:
                programs[batch] = binary and self.driver.load(binary, _optimised(kernel))
            except BuildError:
                programs[batch] = None
        kernel.program = programs[batch] or None
        return kernel.program is not None

    def _build_alone(self, kernel: CompiledKernel) -> None:
        self._install([kernel], self.workers.run(build, _order([kernel])))

    def _install(self, batch: Sequence[CompiledKernel], binary: bytes) -> None:
        optimise = _optimised(batch[0])
        try:
            program = self.driver.load(binary, optimise)
        except BuildError:
            # Not every driver takes its own binaries back. The source is now known to be safe.
            program = self.driver.compile(_sources(batch), optimise)
        else:
            self._cache.put(key := _cache_key(batch), binary)
            for kernel in batch:
                self._cache.put(_cache_key([kernel]) + ".kernel", key.encode())
        for kernel in batch:
            kernel.program = program


def _optimised(kernel: CompiledKernel) -> bool:
    return Workaround.NO_OPTIMISATION not in kernel.variant


def _sources(batch: Sequence[CompiledKernel]) -> list[str]:
    """Several generic kernels may be one and the same."""
    return list(dict.fromkeys(kernel.source for kernel in batch))


def _order(batch: Sequence[CompiledKernel]) -> Order:
    return Order(_sources(batch), _optimised(batch[0]), [kernel.entry for kernel in batch])


def _cache_key(batch: Sequence[CompiledKernel]) -> str:
    return digest(VERSION, "\n".join(_sources(batch)), _optimised(batch[0]))
