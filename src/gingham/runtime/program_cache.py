"""Whole programs on disk, so that a warm start skips the import and the passes.

A program names its kernels but holds none, so repairs, tuned tiles and edited kernels all apply to
one from the cache as they do to a new one.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import TypeVar

from gingham.base.files import Cache, Quota, digest, source_digest
from gingham.base.target import Target
from gingham.graph.location import current_location
from gingham.runtime.program import Program

T = TypeVar("T")
LARGEST_SOURCE = 64 << 20
"""Beyond this a module is mostly constants, which a pickle would only copy."""


class ProgramCache:
    def __init__(self, quota: Quota, target: Target) -> None:
        self._cache, self._target = Cache(quota.root / "programs", quota), target

    def get(self, source: bytes, compile_: Callable[[], tuple[Program, T]]) -> tuple[Program, T]:
        """`source` must decide all that `compile_` gives: the program, and what its front end adds."""
        if len(source) > LARGEST_SOURCE:
            return compile_()
        code = hashlib.sha256(source).hexdigest()
        key, found = digest(source_digest(), self._target.key, code), None
        if stored := self._cache.get(key):
            # NumPy or JAX may have changed under a pickle.
            with contextlib.suppress(pickle.UnpicklingError, ImportError, AttributeError):
                found = pickle.loads(stored)
        if found is None:
            self._cache.put(key, stored := pickle.dumps(compile_(), pickle.HIGHEST_PROTOCOL))
            # What has been through a pickle no longer keeps the front end's module in memory.
            found = pickle.loads(stored)
        program, extra = found
        program.side.stack = current_location().stack
        return program, extra
