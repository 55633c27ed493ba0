"""Imports flow one way, and a name means one thing."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import gingham
from tests.helpers.harness import run_python

ROOT = Path(gingham.__file__).parent
LAYERS = "base graph reference passes kernels devices runtime checks tuning engine frontends diagnosis cli"
MODULES = {
    ".".join(x.relative_to(ROOT).with_suffix("").parts): x
    for x in ROOT.glob("*/**/*.py")
    if x.stem != "__init__"
}


def imports_of(path):
    statements = (x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.ImportFrom))
    names = (y for x in statements for y in (x.module, *(f"{x.module}.{n.name}" for n in x.names)))
    return {x.removeprefix("gingham.") for x in names} & MODULES.keys()


def test_no_module_imports_from_a_later_folder_or_in_a_circle():
    imports = {name: imports_of(path) for name, path in MODULES.items()}
    level = {name: LAYERS.split().index(name.partition(".")[0]) for name in MODULES}
    assert [(a, b) for a in imports for b in imports[a] if level[b] > level[a]] == []
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(MODULES)


def test_a_build_process_starts_without_the_compiler(tmp_path):
    modules = "gingham.runtime.worker_main, gingham.runtime.building, gingham.devices.opencl"
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = run_python(tmp_path, "-c", script).stdout.split()
    assert "pyopencl" in loaded and not {"ml_dtypes", "gingham.graph"} & set(loaded)


def test_the_engine_runs_without_jax(tmp_path):
    script = """if True:
        import sys
        import numpy as np
        from gingham.engine import local
        from gingham.graph.nodes import Elementwise, Graph, Node, Parameter

        x = Node(Parameter(0), (), np.dtype("f4"), 2)
        engine, graph = local.engine(), Graph([x], [Node(Elementwise("add"), [x, x], x.dtype, 2)])
        (y,) = engine.call(engine.compile(graph, "double"), [engine.upload(np.float32([1, 2]))])
        print(engine.fetch(y, x.dtype, 2), [name for name in sys.modules if name.startswith("jax")])
    """
    assert run_python(tmp_path, "-c", script).stdout == "[2. 4.] []\n"


def test_the_pytorch_front_end_imports_one_way_too():
    order = "rules compiling comparing recording operators cuda".split()
    folder = {x: x.split(".")[2] for x in MODULES if x.startswith("frontends.pytorch.")}
    level = {x: order.index(name) for x, name in folder.items() if name in order}
    assert set(level.values()) == set(range(len(order)))
    upward = [(a, b) for a in level for b in imports_of(MODULES[a]) if level.get(b, 0) > level[a]]
    assert upward == []


def test_each_class_has_a_name_of_its_own():
    trees = (ast.parse(x.read_text()) for x in MODULES.values())
    names = Counter(x.name.strip("_") for t in trees for x in t.body if isinstance(x, ast.ClassDef))
    assert [x for x, count in names.items() if count > 1] == []
