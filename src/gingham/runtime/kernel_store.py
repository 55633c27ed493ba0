"""Kernels on disk, which workers write too.

There are three kinds of entry. A fragment's key and variant lead to a kernel's source, that source leads to the
batch in which it was built, and the batch to the driver's binary. So a warm start needs no fragment, and a
kernel whose source has not changed survives an update of gingham.
"""

import os
import pickle
from collections.abc import Sequence
from pathlib import Path

from gingham.base.files import Cache, Quota, digest, source_digest
from gingham.devices.driver import DeviceInfo
from gingham.kernels.variant import Variant
from gingham.runtime.compiled_kernel import CompiledKernel, order_for

VERSION = 2
"""Of the binaries' keys. Under version 1, an entry may hold another batch's binary."""


class KernelStore:
    def __init__(self, root: Path, quota: Quota, info: DeviceInfo, checked: bool) -> None:
        self._cache = Cache(root / "binaries" / digest(info.identity), quota)
        self._conditions = source_digest(), info.target.key, checked

    def _source_key(self, key: str, variant: Variant) -> str:
        return digest(*self._conditions, key, variant) + ".source"

    def source(self, key: str, variant: Variant) -> CompiledKernel | None:
        stored = self._cache.get(self._source_key(key, variant))
        return CompiledKernel(variant, *pickle.loads(stored)) if stored else None

    def has_source(self, key: str, variant: Variant) -> bool:
        """It may yet prove to be damaged."""
        return os.path.exists(self._cache.folder / self._source_key(key, variant))

    def add_source(self, key: str, kernel: CompiledKernel) -> None:
        parts = kernel.entry, kernel.groups, kernel.source, kernel.has_barriers
        self._cache.put(self._source_key(key, kernel.variant), pickle.dumps(parts))

    def batch_of(self, kernel: CompiledKernel) -> str | None:
        stored = self._cache.get(_batch_key([kernel]) + ".kernel")
        return stored.decode() if stored else None

    def binary(self, batch: str) -> bytes | None:
        return self._cache.get(batch)

    def add_binary(self, batch: Sequence[CompiledKernel], binary: bytes) -> None:
        self._cache.put(key := _batch_key(batch), binary)
        for kernel in batch:
            self._cache.put(_batch_key([kernel]) + ".kernel", key.encode())


def _batch_key(batch: Sequence[CompiledKernel]) -> str:
    order = order_for(batch)
    return digest(VERSION, "\n".join(order.sources), order.optimise)
