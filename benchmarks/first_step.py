"""Where the time of a first step goes. Run it twice: the second run is a warm start.

    python benchmarks/first_step.py resnet50

`own_s` is the time inside gingham, from its import to the end of the step: opening the device and
all of JAX's calls to it. The rest of `first_s` is Keras's and JAX's. `audit_s` is the part of
`own_s` that probes, audits and early patrols take.
"""

import collections
import json
import os
import sys
import threading
import time

os.environ["JAX_PLATFORMS"] = "gingham"

from workloads import WORKLOADS, jax, keras, np


class Stopwatch:
    """Runs while any of its functions does, on any thread."""

    def __init__(self):
        self.seconds, self._depth, self._lock = 0.0, 0, threading.Lock()

    def _count(self, step):
        with self._lock:
            if not (self._depth and self._depth + step):
                self.seconds -= step * time.perf_counter()
            self._depth += step

    def around(self, function):
        def timed(*arguments):
            self._count(1)
            try:
                return function(*arguments)
            finally:
                self._count(-1)

        return timed


def measure(first_step):
    watches = collections.defaultdict(Stopwatch)

    def start():
        jax.devices()
        from gingham.checks.supervisor import Supervisor
        from gingham.frontends.pjrt.api import HANDLERS

        for number, (layout, handler) in HANDLERS.items():
            HANDLERS[number] = layout, watches["own_s"].around(handler)
        for name in ("_probe", "_audit", "_try_new", "_patrol_in_line"):
            setattr(Supervisor, name, watches["audit_s"].around(getattr(Supervisor, name)))

    watches["first_s"].around(watches["own_s"].around(start))()
    watches["first_s"].around(first_step)()
    return {name: round(watch.seconds, 2) for name, watch in watches.items()}


def train(name):
    build, batch, _ = WORKLOADS[name]
    model = build()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x = np.random.default_rng(0).random((batch, *model.input_shape[1:]), dtype=np.float32)
    model.fit(x, np.arange(batch, dtype=np.int32) % 10, batch_size=batch, verbose=0)


if __name__ == "__main__":
    print(json.dumps({"workload": sys.argv[1]} | measure(lambda: train(sys.argv[1]))))
