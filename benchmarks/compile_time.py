"""Compile time against depth, from StableHLO to loaded kernels, with gingham's caches empty."""

import dataclasses
import tempfile
import time
from pathlib import Path

from capture import training_step

from gingham.base.settings import read_settings
from gingham.cli.models import transformer
from gingham.devices.discovery import chosen, open_driver
from gingham.engine.engine import Engine
from gingham.frontends.stablehlo.importer import import_module
from gingham.frontends.stablehlo.mlir import parse_module
from gingham.passes.pipeline import schedule_program
from gingham.runtime.report import Report


def seconds(blocks):
    code = training_step(transformer(blocks), batch=32)
    with tempfile.TemporaryDirectory() as folder:
        settings = dataclasses.replace(read_settings(), cache_dir=Path(folder))
        engine = Engine(settings, open_driver(chosen(settings)[0]), Report(None))
        started = time.perf_counter()
        graph = import_module(parse_module(code)).graph
        imported = time.perf_counter()
        engine.compile(graph, "step")
        compiled = time.perf_counter()
        schedule_program(graph, engine.device.info.target, watch=True)
        engine.close()
    return compiled - started, imported - started + time.perf_counter() - compiled


if __name__ == "__main__":
    shallow, deep = seconds(4), seconds(40)
    for what, few, many in zip(("in all", "import and passes alone"), shallow, deep, strict=True):
        print(f"{what}: 4 blocks {few:.2f} s, 40 blocks {many:.2f} s, ratio {many / few:.1f}")
