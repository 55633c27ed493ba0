"""Runs scripts for Keras 2.2 and PlaidML on tf_keras. Importing this does not import TensorFlow."""

import functools
import importlib.util
import os
import sys
import traceback
from importlib.machinery import ModuleSpec
from types import ModuleType

from gingham.graph.location import is_library

PLAIDML = ("plaidml", "plaidml.keras", "plaidml.keras.backend")


def install(asked: bool) -> None:
    """Unless it is `asked` for, Keras 2.2 is only for a script that turns out to want PlaidML."""
    sys.meta_path.insert(0, _KerasFinder(asked))


def _words_of_script() -> set[str]:
    """The imports, names and strings of the user's code that is running, even those still ahead."""
    running = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (code for code in running if not is_library(code.co_filename))
    return {x for code in own for x in (*code.co_names, *code.co_consts) if isinstance(x, str)}


class _KerasFinder:
    """A finder and a loader, for `keras` and `plaidml`."""

    def __init__(self, active: bool) -> None:
        self.active = active

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name in ("keras", "plaidml", "tensorflow"):
            self._decide(name)
        if not self.active:
            return None
        if name == "keras" or name in PLAIDML:
            return self._spec(name)
        if name.startswith("keras."):
            from gingham.frontends.keras2 import modules

            return self._spec(name) if modules.exists(name) else None
        return None

    def _decide(self, name: str) -> None:
        """This comes before TensorFlow's import too, which would load Keras 3."""
        wants_plaidml = name == "plaidml" or os.environ.get("KERAS_BACKEND") in PLAIDML
        if not self.active and wants_plaidml and "keras" in sys.modules:
            raise ImportError(
                "Keras 3 was loaded before PlaidML was asked for. Use `gingham run --keras2`."
            )
        self.active = self.active or wants_plaidml or bool(_words_of_script() & {*PLAIDML[1:]})
        if self.active:
            os.environ["TF_USE_LEGACY_KERAS"] = "1"

    def _spec(self, name: str) -> ModuleSpec:
        if (real := importlib.util.find_spec("tf_keras")) is None:
            raise ImportError(
                "A script for Keras 2 or PlaidML runs on tf_keras. Install gingham[tensorflow]."
            )
        return ModuleSpec(name, self, origin=real.origin, is_package=True)  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "plaidml.keras":
            vars(module)["install_backend"] = lambda *_, **__: None
        if module.__name__ in PLAIDML:
            return
        _adapt_once()
        from gingham.frontends.keras2 import modules

        modules.fill(module)


@functools.cache
def _adapt_once() -> None:
    from gingham.frontends.keras2 import conventions

    packages = {x.partition(".")[0] for x in _words_of_script()}
    conventions.adapt(graph_mode="tensorflow" not in packages)


def would_help(error: BaseException) -> bool:
    """Whether a script failed for being written for Keras 2."""
    if not getattr(sys.modules.get("keras"), "__version__", "3").startswith("3"):
        return False
    if isinstance(error, ImportError):
        package, _, within = (error.name or "").partition(".")
        return package == "keras" and not within.startswith("src")  # Keras 2.2 had none.
    signs = "plaidml|'lr'|'nb_epoch'|_generator'|'predict_classes'|module 'keras".split("|")
    return isinstance(error, AttributeError | TypeError | ValueError) and any(
        x in str(error) for x in signs
    )
