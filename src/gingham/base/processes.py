"""Starts parts of gingham in processes of their own. `multiprocessing` would run the user's script again."""

import os
import sys
from pathlib import Path


def own_module(name: str) -> tuple[list[str], dict[str, str]]:
    """The command and the environment. They find this very gingham, and none of the user's modules."""
    search = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(search), "OPENBLAS_NUM_THREADS": "1"}
    return [sys.executable, "-P", "-m", name], os.environ | variables
