"""What a user's process must live through. Exits 0 if it does."""

import contextlib
import os
import signal
import sys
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
for attempt in range(40):
    try:
        threading.Timer(0.002 + attempt / 997, os.kill, (os.getpid(), signal.SIGINT)).start()
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            step(np.zeros((8, 8), np.float32)).block_until_ready()
    except KeyboardInterrupt:
        arrived += 1
assert arrived >= 35 and count_from(0) == 100

# A handler's own exception arrives as itself, even from a call that would never end.
forever = jax.jit(lambda x, limit: jax.lax.while_loop(lambda x: x[0, 0] != limit, step, x))
zeros = np.zeros((8, 8), np.float32)
forever(zeros, 1.0)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
try:
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    forever(zeros, -1.0)
except SystemExit as stop:
    assert stop.code == 3

# A forked child gets an error, and leaves the parent's device alone.
unread = step(zeros)
if not (child := os.fork()):
    for use in (
        lambda: step(zeros),
        unread.block_until_ready,
        lambda: np.asarray(unread),
        lambda: unread * 5,
    ):
        try:
            use()
        except jax.errors.JaxRuntimeError as error:
            assert "spawn" in str(error)
        else:
            os._exit(1)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0 and (np.asarray(unread * 7) == 7).all()

in_flight_at_exit = [step(np.zeros((8, 8), np.float32)) for _ in range(10)]
