"""The rules that every graph obeys. The tests check them before and after every pass."""

from collections.abc import Iterator, Sequence

from gingham.base.dtypes import BOOL, U32, is_integer
from gingham.graph.index import Index, Var
from gingham.graph.nodes import (
    Case,
    Cholesky,
    Constant,
    Contract,
    Copy,
    Elementwise,
    Exchange,
    Gather,
    Graph,
    HostCall,
    Iota,
    Node,
    Parameter,
    Reduce,
    Result,
    Scatter,
    Scores,
    Solve,
    Sort,
    Update,
    View,
    While,
    element,
    may_stay_narrow,
)
from gingham.graph.printer import show
from gingham.graph.tensor import COMPARISONS

Rule = tuple[bool, str]
"""Whether it holds, and what it asks for."""


class MalformedError(Exception):
    """A bug in the importer or in a pass."""


def verify(graph: Graph) -> None:
    for node in graph.nodes:
        rules = [(all(x.serial < node.serial for x in node.operands), "operands that are older")]
        if isinstance(node.op, Parameter):
            rules.append((node in graph.parameters[node.op.number :][:1], "its place in the graph"))
        if broken := next((text for holds, text in (*rules, *_rules(node)) if not holds), None):
            raise MalformedError(f"{node} needs {broken}, in\n{show(graph)}")
        for region in node.regions:
            verify(region)


def _alike(some: Sequence[Node], others: Sequence[Node]) -> bool:
    return [(x.dtype, x.size) for x in some] == [(x.dtype, x.size) for x in others]


def _only_uses(index: Index, *variables: Var) -> Rule:
    return index.variables <= set(variables), "addresses in its own variables"


def _rules(node: Node) -> Iterator[Rule]:
    operands, own = node.operands, element(node.size)
    match node.op:
        case Constant(data):
            yield len(data) == node.nbytes, "data for each element"
        case Iota(value):
            yield _only_uses(value, own)
        case Copy():
            yield _alike(operands, [node]), "an operand like itself"
        case Elementwise(name):
            yield all(x.size in (1, node.size) for x in operands), "operands of its size, or of one"
            values = operands[name == "select" :]
            yield name != "select" or operands[0].dtype == BOOL, "a truth to select by"
            yield len({x.dtype for x in values}) == 1, "operands of one type"
            result = BOOL if name in COMPARISONS else values[0].dtype
            yield name in ("convert", "bitcast") or node.dtype == result, f"the type {result}"
        case View(pieces):
            yield len(pieces) == len(operands), "a piece for each operand"
            yield all(x.dtype == node.dtype for x in operands), "operands of its type"
            yield not pieces[-1].conditions, "a last piece that always applies"
            yield from (_only_uses(index, own) for index in node.indices)
        case Gather(address, starts):
            yield operands[0].dtype == node.dtype, "a source of its type"
            yield [is_integer(x.dtype) for x in operands[1:]] == [True] * len(starts), "its starts"
            yield _only_uses(address, own, *starts)
        case Update(address, starts):
            yield _alike(operands[:1], [node]), "a base like itself"
            yield [x.size for x in operands[2:]] == [1] * len(starts), "a scalar for each start"
            yield _only_uses(address, element(operands[1].size), *starts)
        case Scatter(width):
            yield _alike(operands[:1], [node]), "a base like itself"
            yield operands[2].size == operands[1].size * width, "a row of updates for each number"
        case Reduce() as op:
            terms, identities = operands[: len(operands) // 2], operands[len(operands) // 2 :]
            yield all(x.size * op.splits == node.size * op.length for x in terms), "whole rows"
            yield all(x.size == 1 for x in identities), "scalar identities"
        case Contract() as op:
            (rows, columns), rests = zip(
                *(divmod(x.size, op.batch * op.length or 1) for x in operands), strict=True
            )
            fits = rows == op.rows and columns >= op.columns and not any(rests)
            yield fits or not op.batch * op.length, "operands of its shape, but for spare columns"
            narrow = may_stay_narrow(operands[0].dtype, node.dtype)
            same = operands[0].dtype == operands[1].dtype
            yield same and (narrow or operands[0].dtype == node.dtype), "factors that suit its type"
            yield node.size == op.splits * op.batch * op.rows * op.columns, "a size of its shape"
        case Scores(length, batch, rows, columns):
            sizes = [batch * rows * length, batch * columns * length, batch * rows * columns]
            yield [x.size for x in (*operands, node)] == sizes, "operands of its shape"
        case Sort():
            yield (
                node.dtype == U32 and _alike(operands, [node] * len(operands)),
                "words like itself",
            )
        case Solve(length, sides):
            yield _alike(operands[:1], [node]), "right-hand sides like itself"
            yield operands[1].size * sides == node.size * length, "a matrix for each run of sides"
        case Cholesky(length, order):
            yield length == order**2 and _alike(operands, [node]), "square matrices like itself"
        case While(condition, body):
            yield (
                all(_alike(x.parameters, operands) for x in node.regions),
                "regions that take its state",
            )
            yield _alike(body.results, operands[: len(body.results)]), "a body that gives its state"
            yield (condition.results[0].dtype, condition.results[0].size) == (BOOL, 1), "a test"
        case Case(branches):
            yield (
                all(_alike(x.parameters, operands[1:]) for x in branches),
                "branches that take its operands",
            )
            yield (
                all(_alike(x.results, branches[0].results) for x in branches),
                "branches that agree",
            )
        case Result(number):
            (maker,) = operands
            yield (
                isinstance(maker.op, While | Case | HostCall | Exchange),
                "a maker of several results",
            )
            for region in maker.regions[-1:]:
                yield _alike(region.results[number:][:1], [node]), "the type of that result"
