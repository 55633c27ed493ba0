"""A worker's own side. It imports little, so that a small program's first build starts soon."""

import os
import pickle
import signal
import sys

from gingham.base.errors import DeviceError
from gingham.devices.discovery import open_driver
from gingham.devices.driver import BuildError, KernelDriver


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Drivers print.
    driver = open_driver(pickle.load(sys.stdin.buffer))
    assert isinstance(driver, KernelDriver)
    answer: object = True
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = function(driver, *arguments)
        except (BuildError, DeviceError) as error:
            answer = str(error)
        del arguments


if __name__ == "__main__":
    serve()
