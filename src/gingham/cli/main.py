"""The commands and their options. Each imports what it needs, so that the others start quickly."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Argument, Exit, Option, Typer

import gingham
from gingham.base.errors import DeviceFullError, GinghamError
from gingham.base.messages import say
from gingham.base.settings import read_settings
from gingham.cli.output import USAGE_ERROR
from gingham.frontends import keras2 as old_keras
from gingham.frontends.tensorflow import version1

app = Typer(
    help="Train neural networks on any GPU, and trust the numbers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
runs_a_script = app.command(
    context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True}
)
Script = Annotated[Path, Argument(help="A PyTorch, Keras, JAX or TensorFlow program.")]
Arguments = Annotated[list[str] | None, Argument(help="Passed to the script.")]
TF1 = Annotated[bool, Option("--tf1", help="The script was written for TensorFlow 1.")]
Keras2 = Annotated[bool, Option("--keras2", help="The script was written for Keras 2.2.")]
AsJSON = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"gingham {gingham.__version__}")
        raise Exit


@app.callback()
def _options(
    _: Annotated[
        bool, Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None: ...


@runs_a_script
def run(
    script: Script,
    arguments: Arguments = None,
    module: Annotated[bool, Option("-m", help="SCRIPT is a module, as in `python -m`.")] = False,
    profile: Annotated[
        bool, Option("--profile", help="Time each kernel, and write gingham-trace.json.")
    ] = False,
    tune: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Spend this long finding faster tiles.")
    ] = 0,
    tf1: TF1 = False,
    keras2: Keras2 = False,
) -> None:
    """Run a script on the device, as `python SCRIPT ARGUMENTS` would on the CPU."""
    if profile:
        os.environ.setdefault("GINGHAM_PROFILE", "gingham-trace.json")
    if tune:
        os.environ["GINGHAM_TUNE"] = str(tune)
    _prepare(str(script) if module else script, tf1, keras2)
    if report := read_settings().report:  # So that even a script that computes nothing leaves one.
        from gingham.runtime.report import Report

        Report(report).write()
    _outside_typer(_run, str(script) if module else script, arguments or [])


def _run(path: Path | str, arguments: list[str]) -> None:
    from gingham.cli import script
    from gingham.engine import local

    ending = script.run(path, arguments)
    if local.opened or not script.failed(ending):
        for text in script.summary():
            say(text)
    script.end_as(ending, path)


@app.command()
def demo(epochs: Annotated[int, Option(min=1, help="Passes over the data.")] = 8) -> None:
    """Train a small convolutional network on scikit-learn's handwritten digits."""
    os.environ["KERAS_BACKEND"] = "jax"
    _prepare()
    from gingham.cli.demo import train

    train(epochs)


@app.command()
def devices(
    use: Annotated[
        str | None, Option(metavar="NAME", help="Save this choice. Commas name several.")
    ] = None,
    forget: Annotated[bool, Option("--forget", help="Drop the saved choice.")] = False,
    as_json: AsJSON = False,
) -> None:
    """List every device with its limits and known faults, or say what to install."""
    from gingham.cli.devices import show

    sys.exit(show(read_settings(), use, forget, as_json))


@app.command()
def doctor(
    device: Annotated[str | None, Argument(help="By default, the default device.")] = None,
    timeout: Annotated[
        float, Option(min=1, max=1e6, metavar="SECONDS", help="When an area counts as hung.")
    ] = 240,
    minutes: Annotated[
        float, Option(min=0, max=1e5, metavar="N", help="Test memory and load for so long.")
    ] = 0,
    as_json: AsJSON = False,
) -> None:
    """Test a device and its driver, and store the repairs that they need."""
    from gingham.cli import devices

    sys.exit(devices.doctor(read_settings(), device, timeout, minutes, as_json))


@runs_a_script
def compare(
    script: Script,
    arguments: Arguments = None,
    steps: Annotated[
        int | None, Option(min=1, help="Compare only so many calls of each program.")
    ] = None,
    tf1: TF1 = False,
    keras2: Keras2 = False,
    as_json: AsJSON = False,
) -> None:
    """Run a script on the device and on the CPU, and show where they first part."""
    _prepare(script, tf1, keras2)
    _keep_checks_on()
    from gingham.cli import compare as command

    _outside_typer(command.compare, script, arguments or [], steps, as_json)


@app.command()
def bench(
    models: Annotated[
        list[str] | None, Argument(help="Their names, or all. By default, the three smallest.")
    ] = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each figure.")] = 1,
    as_json: AsJSON = False,
) -> None:
    """Time standard models, training and inference, beside JAX's CPU."""
    os.environ["KERAS_BACKEND"] = "jax"
    _prepare()
    from gingham.cli import bench

    bench.bench(models or [], seconds, as_json)


@app.command()
def report(
    file: Annotated[Path, Argument(help="What GINGHAM_REPORT wrote.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="By default, FILE as .html.")
    ] = None,
    as_json: AsJSON = False,
) -> None:
    """Turn a report into one HTML page."""
    from gingham.cli import report as command

    command.report(file, output, as_json)


@runs_a_script
def bundle(
    file: Annotated[
        Path | None,
        Argument(
            help="The script that meets the fault, or its report. By default, the doctor's tests."
        ),
    ] = None,
    arguments: Arguments = None,
    output: Annotated[Path, Option("--output", "-o")] = Path("gingham-bundle.py"),
    with_data: Annotated[
        bool, Option("--with-data", help="Include the script's own numbers, if no others fail.")
    ] = False,
    tf1: TF1 = False,
    keras2: Keras2 = False,
    as_json: AsJSON = False,
) -> None:
    """Write a device's fault as a small script, for the driver's maintainers."""
    if file and file.suffix.lower() == ".json" and arguments:
        raise GinghamError(
            f"Put the options before the report: gingham bundle {' '.join(arguments)} {file}"
        )
    _prepare(file if file and file.suffix.lower() != ".json" else None, tf1, keras2)
    _keep_checks_on()
    from gingham.cli import bundle as command

    _outside_typer(
        command.make_bundle, file, arguments or [], output.absolute(), with_data, as_json
    )


@app.command()
def cache(
    parts: Annotated[
        list[str] | None, Argument(help="What to clear: programs, binaries, tuning or repairs.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Delete what is cached.")] = False,
    as_json: AsJSON = False,
) -> None:
    """Show or clear built kernels, tuning results and remembered repairs."""
    from gingham.cli.cache import PARTS, show

    parts = [part.strip().lower() for part in parts or PARTS]
    if unknown := [part for part in parts if part not in PARTS]:
        raise GinghamError(
            f"The cache has no part {unknown[0]!r}. Use --clear, and any of: {', '.join(PARTS)}."
        )
    show(read_settings().cache_dir, parts if clear else [], as_json)


def _prepare(script: Path | str | None = None, tf1: bool = False, keras2: bool = False) -> None:
    if isinstance(script, Path) and not (script.is_file() or (script / "__main__.py").is_file()):
        raise GinghamError(f"There is no script {script}. Check the path.")
    read_settings()
    gingham.use()
    if tf1:
        version1.pretend()
    if script:
        old_keras.install(asked=keras2)


def _keep_checks_on() -> None:
    """They are what finds the kernel."""
    if read_settings().check == "off":
        os.environ["GINGHAM_CHECK"] = "on"


class _Later(BaseException):
    def __init__(self, work: Callable[[], int | None]) -> None:
        self.work = work


def _outside_typer(function: Callable[..., int | None], *arguments: object) -> NoReturn:
    """Typer would reinterpret a script's exceptions and Ctrl-C."""
    raise _Later(functools.partial(function, *arguments))


def main() -> None:
    try:
        try:
            app(prog_name="gingham")
        except _Later as later:
            work = later.work
        sys.exit(work())
    except (GinghamError, DeviceFullError) as error:
        say(str(error))
        sys.exit(USAGE_ERROR)
