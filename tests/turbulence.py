"""What a user's process must live through. Exits 0 if it does."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

step = jax.jit(lambda x: x @ np.eye(8, dtype=np.float32) + 1)


def count_from(start):
    x = np.full((8, 8), start, np.float32)
    for _ in range(100):
        with contextlib.suppress(ZeroDivisionError):
            [step(x), 1 / 0]  # An array dies while an exception is pending.
        x = step(x)
    return np.asarray(x)[3, 5]


assert list(ThreadPoolExecutor(4).map(count_from, range(4))) == [100, 101, 102, 103]

signal.signal(signal.SIGINT, signal.default_int_handler)
arrived = 0
for attempt in range(10):
    try:
        threading.Timer(0.02 + attempt / 997, os.kill, (os.getpid(), signal.SIGINT)).start()
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            step(np.zeros((8, 8), np.float32)).block_until_ready()
    except KeyboardInterrupt:
        arrived += 1
assert arrived >= 5 and count_from(0) == 100

in_flight_at_exit = [step(np.zeros((8, 8), np.float32)) for _ in range(10)]
