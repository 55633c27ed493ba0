"""What the passes make of small programs: their graphs before and after, and their launches."""

import textwrap

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from gingham.base.dtypes import F16, F32, I32
from gingham.base.target import Target
from gingham.graph.nodes import Elementwise, Graph, Node, Parameter
from gingham.graph.printer import show
from gingham.kernels.contract import Operand
from gingham.kernels.sweep import schedule_sweep
from gingham.kernels.variant import Variant
from gingham.passes.pipeline import PASSES, schedule_program
from gingham.runtime.planning import compile_graph
from tests.helpers.cases import adam_step, attention, batch_norm, lstm, with_gradients
from tests.helpers.harness import assert_agrees, graph_of, normal, using_engine, whole
from tests.helpers.verifier import MalformedError, verify

GPU = Target()
X, W, B = normal(256, 128), normal(128, 128), normal(128)


def assert_rewrites(name, function, arguments, before, after):
    graph = graph_of(function, *arguments)
    graph = graph if name == "simplify" else PASSES["simplify"](graph, GPU)
    shown = show(graph), show(PASSES[name](graph, GPU))
    assert shown == tuple(textwrap.dedent(x).strip() for x in (before, after))


def test_a_large_transpose_goes_in_patches(engine):
    function, x = lambda x: x.transpose(0, 2, 1) + 1, whole(4, 208, 320)
    (task,) = schedule_program(graph_of(function, x), GPU).steps
    assert schedule_sweep(task.fragment.parts[0], GPU, Variant()).turn == 208
    assert_agrees(engine, function, x, tolerance=0)


def test_a_shader_spells_out_a_sum_whose_last_chunk_is_short():
    function, x = lambda x: (x.sum(0), x.T.max()), whole(9001, 8)
    with using_engine({"device": "vulkan", "emulated_barriers": False, "units": 2}) as engine:
        target = engine.device.info.target
        parts = [
            y
            for z in schedule_program(graph_of(function, x), target).steps
            for y in z.fragment.parts
        ]
        assert any(schedule_sweep(part, target, Variant()).spelled_out for part in parts)
        assert_agrees(engine, function, x, tolerance=0)


def test_quantised_weights_are_unpacked_as_they_are_read(engine):
    def layer(x, weights, scales):
        return x @ (weights.astype(x.dtype) * scales)

    arguments = whole(4, 1024), whole(1024, 1024, dtype="i1"), whole(1024)
    assert compile_graph(graph_of(layer, *arguments), "", GPU).largest < 1024**2
    assert_agrees(engine, layer, *arguments, tolerance=0)


def test_a_checkpoint_is_computed_again():
    def products(wrap):
        layer = wrap(lambda x: jnp.tanh(x @ W))
        graph = graph_of(jax.value_and_grad(lambda x: layer(x).sum()), X)
        return sum(
            bool(x.contraction)
            for y in schedule_program(graph, GPU).steps
            for x in y.fragment.parts
        )

    assert (products(lambda f: f), products(jax.checkpoint)) == (2, 3)


def test_simplify_joins_views_and_folds_constants():
    before = """
        (%0: float32[6]) {
          %1: float32[6] = view[(3*(1*i<6>+0)%2+1*(1*i<6>+0)//2+0)](%0)
          %2: float32[6] = view[(2*(1*i<6>+0)%3+1*(1*i<6>+0)//3+0)](%1)
          %3: float32[1] = add(2.0, 1.0)
          %4: float32[6] = view[(0)](%3)
          %5: float32[6] = multiply(%2, %4)
          return %5
        }"""
    after = """
        (%0: float32[6]) {
          %1: float32[6] = multiply(%0, 3.0)
          return %1
        }"""
    assert_rewrites(
        "simplify", lambda x: x.T.T * (jnp.float32(2) + 1), [normal(2, 3)], before, after
    )


def test_predication_selects_among_cheap_branches():
    before = """
        (%0: int32[1], %1: float32[128]) {
          %2: int32[1] = maximum(%0, 0)
          %3: int32[1] = minimum(%2, 1)
          %4: results = case(%3, %1)
            (%5: float32[128]) {
              %6: float32[128] = sine(%5)
              return %6
            }
            (%7: float32[128]) {
              %8: float32[128] = exponential(%7)
              return %8
            }
          %9: float32[128] = result[number=0](%4)
          return %9
        }"""
    after = """
        (%0: int32[1], %1: float32[128]) {
          %2: int32[1] = maximum(%0, 0)
          %3: int32[1] = minimum(%2, 1)
          %4: float32[128] = sine(%1)
          %5: float32[128] = exponential(%1)
          %6: bool[1] = eq(%3, 0)
          %7: float32[128] = select(%6, %4, %5)
          return %7
        }"""
    assert_rewrites(
        "predication", lambda n, x: lax.switch(n, [jnp.sin, jnp.exp], x), [0, B], before, after
    )


def test_predication_makes_a_trip_too_many_harmless():
    before = """
        (%0: float32[1]) {
          %1: results = while(%0)
            (%2: float32[1]) {
              %3: bool[1] = lt(%2, 9.0)
              return %3
            }
            (%4: float32[1]) {
              %5: float32[1] = exponential(%4)
              return %5
            }
          %6: float32[1] = result[number=0](%1)
          return %6
        }"""
    after = """
        (%0: float32[1]) {
          %1: results = while[predicated=True](%0)
            (%2: float32[1]) {
              %3: bool[1] = lt(%2, 9.0)
              return %3
            }
            (%4: float32[1]) {
              %5: float32[1] = exponential(%4)
              %6: bool[1] = lt(%4, 9.0)
              %7: float32[1] = select(%6, %5, %4)
              return %7
            }
          %8: float32[1] = result[number=0](%1)
          return %8
        }"""
    assert_rewrites(
        "predication", lambda x: lax.while_loop(lambda x: x < 9, jnp.exp, x), [0.0], before, after
    )


def test_ownership_copies_an_argument_before_it_is_updated():
    def put(x, new, n):
        return lax.dynamic_update_slice(x, new, [n], allow_negative_indices=False)

    before = """
        (%0: float32[128], %1: float32[1], %2: int32[1]) {
          %3: float32[128] = update[address=(1*start0<128>+0), starts=(start0<128>,)](%0, %1, %2)
          return %3
        }"""
    after = """
        (%0: float32[128], %1: float32[1], %2: int32[1]) {
          %3: float32[128] = copy(%0)
          %4: float32[128] = update[address=(1*start0<128>+0), starts=(start0<128>,)](%3, %1, %2)
          return %4
        }"""
    assert_rewrites("ownership", put, [B, B[:1], 0], before, after)


def solver(y, w):
    def step(state):
        return state[0] + 0.01, state[1] + 0.01 * jnp.tanh(w @ state[1])

    return lax.while_loop(lambda state: state[0] < 20, step, (0.0, y))


def recurrence(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]


LAUNCHES = {
    "a chain of maps and views": (1, lambda x: jnp.tanh(x.T[::-1] * 2).reshape(-1) + 1, X),
    "a product with its epilogue": (1, lambda x, w, b: jax.nn.relu(x @ w + b), X, W, B),
    "a softmax": (1, jax.nn.softmax, X),
    "a layer normalisation": (4, jax.nn.standardize, X),
    "small independent maps": (1, lambda *xs: [x + 1 for x in xs], *map(normal, range(1, 20))),
    "an optimizer's step": (2, adam_step, W, W, W, X),
    "attention with gradients": (10, with_gradients(attention), *[normal(4, 64, 32)] * 2),
    "batch normalisation with gradients": (10, with_gradients(batch_norm), normal(64, 50, 128), B),
    "a solver's loop": (4, solver, B, W),
    "a recurrence with gradients": (6, with_gradients(recurrence), W, normal(9, 32, 128)),
    "an LSTM with gradients": (10, with_gradients(lstm), normal(9, 64, 256), normal(512, 1024)),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_launches(name):
    """A smaller number is good news, and should be written down."""
    expected, *case = LAUNCHES[name]
    # Newer JAX saves more for an LSTM's gradient.
    expected += "LSTM" in name and jax.__version_info__ >= (0, 12)
    assert len(compile_graph(graph_of(*case), name, GPU).launches) == expected


def test_stacking_leaves_the_launches_of_a_recurrence_few_buffers(monkeypatch):
    def most_buffers():
        program = compile_graph(graph_of(with_gradients(lstm), normal(9, 8, 32), W[:64]), "", GPU)
        return max(len(x.arguments) for x in program.launches)

    joined = most_buffers()
    monkeypatch.setitem(PASSES, "stacking", lambda graph, _: graph)
    assert (most_buffers(), joined) == (21, 11)


def test_the_verifier_names_the_broken_rule():
    x, n = Node(Parameter(0), (), F32, 4), Node(Parameter(1), (), I32, 4)
    with pytest.raises(MalformedError, match=r"(?s)operands of one type.*add\(%0, %1\)"):
        verify(Graph([x, n], [Node(Elementwise("add"), [x, n], F32, 4)]))
    with pytest.raises(MalformedError, match="its place in the graph"):
        verify(Graph([n], [Node(Elementwise("negate"), [x], F32, 4)]))


def test_a_rounded_product_reaches_memory_in_its_narrow_type():
    def function(x, w, b):
        return batch_norm((x @ w + b).astype(F32)[None], B)

    graph = graph_of(function, *(x.astype(F16) for x in (X, W, B)))
    first = schedule_program(graph, GPU).steps[0].fragment
    assert first.parts[0].contraction and [x.dtype for x in first.outputs] == [F16]


def weight_gradient(layer, x, w):
    def step(x, w):
        return w - jax.grad(lambda w: jnp.square(layer(x, w.astype(F16))).sum())(w)

    program = compile_graph(graph_of(step, x.astype(F16), w), "", GPU)
    parts = [program.fragment(x).parts[0] for x in program.launches]
    return [x for x in parts if x.contraction][-1]


def test_a_rounded_weight_gradient_is_computed_the_way_that_its_weights_lie():
    axes = weight_gradient(jnp.matmul, X, W[:, :96]).axes
    assert (axes.row.extent, axes.column.extent) == (128, 96)


@pytest.mark.parametrize("spacing", [1, 2])
def test_a_weight_gradient_reads_the_channels_of_its_images_as_vectors(spacing):
    def layer(x, w):
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, w, (1, 1), [(1, 1)] * 2, [spacing] * 2, None, layout)

    product = weight_gradient(layer, normal(2, 9, 9, 16), normal(3, 3, 16, 8)).contraction
    assert [Operand(x, product.op).strides(False, 8) for x in product.operands] == [{1}, {1}]


def depthwise(x, w):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, x.shape[-1])


def pooled(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


IMAGES = normal(4, 24, 24, 32)
VECTOR_SWEEPS = {
    "a depthwise convolution": (with_gradients(depthwise), IMAGES, normal(3, 3, 1, 32)),
    "a pooling's gradient": (lambda x, y: jax.vjp(pooled, x)[1](y), IMAGES, IMAGES[:, ::2, ::2]),
    "a vector times a matrix": (jnp.matmul, normal(256), normal(256, 512)),
    "joined channels": (lambda x, y: jnp.concatenate([x, y], -1), IMAGES, IMAGES[..., :8]),
}


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("name", VECTOR_SWEEPS)
def test_large_arrays_are_read_in_vectors_and_never_stored_wider(name, dtype):
    function, *arguments = VECTOR_SWEEPS[name]
    graph = graph_of(function, *(x.astype(dtype) for x in arguments))
    parts = [x for task in schedule_program(graph, GPU).steps for x in task.fragment.parts]
    large = [x for x in parts if x.axes.row.extent * x.axes.term.extent >= IMAGES.size]
    assert {schedule_sweep(x, GPU, Variant()).row_lanes for x in large} == {4}
    outputs = [y.node for x in large for y in x.outputs if y.node.size >= IMAGES.size]
    assert {x.dtype for x in outputs} <= {dtype}


def guarded_update(w, x):
    gradient = jax.grad(lambda w: jnp.square(x @ w).sum())(w)
    return lax.cond(jnp.isfinite(gradient).all(), lambda: w - gradient / 1024, lambda: w)


@pytest.mark.parametrize(("batch", "waits"), [(2, True), (256, False)])
def test_a_branch_that_is_slight_beside_its_program_does_not_wait_for_the_host(
    cpu_engine, batch, waits
):
    w, x = whole(300, 300), whole(batch, 300, low=0, high=2)
    assert compile_graph(graph_of(guarded_update, w, x), "", GPU).reads_back == waits
    for scale in (1, 1e30):
        assert_agrees(cpu_engine, guarded_update, w, x * scale)
    assert cpu_engine.report.findings == []
