"""Decides which nodes are computed once and kept, and which again wherever they are read.

A kept node need not reach memory: fusion may put it in one kernel with all of its readers.

Some must be kept: results, sums, whatever a loop or an update takes, and the operands of a product,
which reads each element many times. A sum that is rounded to a narrower type is kept in that. For the
rest, a walk from the results counts how often each element is read, and one from the arguments counts
what it costs. In `exp(x) / sum(exp(x))`, the exponential is read twice and is slow, so it is kept.
`x * 2` in its place would be computed twice.
"""

from collections import Counter, defaultdict

from gingham.base.dtypes import is_integer
from gingham.base.target import Target
from gingham.graph.access import elementwise_cone, is_lazy, only_moves, weight_nodes
from gingham.graph.nodes import (
    Attention,
    Contract,
    Control,
    Copy,
    Elementwise,
    Gather,
    Graph,
    Node,
    Reduce,
    Rough,
    Scatter,
    Scores,
    View,
    ancestors,
)  # fmt: skip
from gingham.graph.sizes import surely_at_most, typical
from gingham.passes.bundling import bindings, room_for_buffers
from gingham.passes.ownership import overwritten

SLOW_OPERATIONS = dict.fromkeys(
    """power sqrt rsqrt cbrt exponential exponential_minus_one log log_plus_one tanh sine cosine tan
    atan2 remainder""".split(),
    9,
) | {"divide": 3}
ROUGH_OPERATION = 3
CHEAP = 8
"""The most work worth repeating to save a store and a load."""
BULK, CHEAP_IN_BULK = 4 << 20, 20
"""A GPU repeats more work on so many bytes, if it then loads no more, as for a sigmoid in a gradient.
If it loads only half as much, it repeats twice that."""
FREE_IN_A_LOOP = 1 << 16
"""Instructions that each unit of a GPU may repeat, since storing a node may take another launch."""
FEW_LINES = 16
MOST_INPUTS = 16
LARGEST_EXPRESSION = 400


def cost(node: Node) -> int:
    """Roughly the instructions for one element, operands aside."""
    if isinstance(node.op, Rough):
        return ROUGH_OPERATION
    if isinstance(node.op, Elementwise):
        return SLOW_OPERATIONS.get(node.op.name, 1)
    if isinstance(node.op, View):
        return max(len(node.op.pieces) - 2, 0)
    return int(isinstance(node.op, Gather))


def choose_stored(graph: Graph, target: Target, in_loop: bool = False) -> set[Node]:
    users = graph.users()
    required = _required(graph, users, target)
    free = FREE_IN_A_LOOP * target.units if in_loop and target.gpu else 0
    optional = _worth_keeping(graph, required, free, CHEAP_IN_BULK * target.gpu)
    stored = required | _needed_in_several_places(graph, users, required, optional)
    _keep_within_bindings(graph, stored, target)
    return stored


def _keep_within_bindings(graph: Graph, stored: set[Node], target: Target) -> None:
    """Stores more, until each kernel's inputs and its result are few enough for the device."""
    inputs: dict[Node, frozenset[Node]] = {}
    room = room_for_buffers(target)

    def behind(node: Node) -> frozenset[Node]:
        return frozenset([node]) if node in stored else inputs[node]

    count = -1
    while count < (count := len(stored)):  # What is stored for one node changes what others read.
        for node in graph.nodes:
            own = bindings([node], target) if node in stored else 1
            while True:
                inputs[node] = frozenset().union(*map(behind, node.operands))
                if isinstance(node.op, Control) or bindings(inputs[node], target) + own <= room:
                    break
                views = [max(node.operands, key=lambda x: len(behind(x)), default=node)]
                if len(behind(views[0])) < 2:
                    break
                while views[-1].plain_address is not None:  # These may be larger than their source.
                    views.append(views[-1].operands[0])
                stored.add(views[-1])
                inputs.update(dict.fromkeys(views, frozenset(views[-1:])))


def _required(graph: Graph, users: dict[Node, list[Node]], target: Target) -> set[Node]:
    stored = set(graph.results)
    for node in graph.nodes:
        if isinstance(node.op, Copy) or not (is_lazy(node) or node.is_literal):
            stored.add(node)
        if isinstance(node.op, Control):
            stored.update(node.operands)
        for operand in overwritten(node):
            stored.update([operand, *users[operand]])
        if isinstance(node.op, Contract | Scores):
            stored.update(*map(_behind_loader, _read_repeatedly(node, node.op, target)))
    return stored | {node for node in graph.nodes if _rounds_a_sum(node, users)}


def _read_repeatedly(node: Node, op: Contract | Scores, target: Target) -> list[Node]:
    """A large operand that meets only a few lines is read once, as quantised weights are in generation."""
    if isinstance(op, Attention):
        return [node.operands[1]]
    others = zip(node.operands, (op.columns, op.rows), strict=True)
    return [
        x
        for x, lines in others
        if not (
            target.gpu
            and surely_at_most(lines, FEW_LINES)
            and typical(x.nbytes) >= BULK
            and _is_unpacked(x)
        )
    ]


def _is_unpacked(node: Node) -> bool:
    """It is a little arithmetic on integers."""
    while node.plain_address is not None:
        node = node.operands[0]
    work = elementwise_cone(node, lambda _: False)
    reads = {x for y in work for x in y.operands} - set(work)
    return sum(map(cost, work)) <= CHEAP and any(
        is_integer(x.dtype) and x.size == node.size for x in reads
    )


def _rounds_a_sum(node: Node, users: dict[Node, list[Node]]) -> bool:
    """It is all that reads a wider total, which then need not reach memory."""
    if node.op != Elementwise("convert"):
        return False
    (total,) = node.operands
    is_sum = isinstance(total.op, Contract | Reduce)
    return is_sum and node.dtype.itemsize < total.dtype.itemsize and len(users[total]) == 1


def _behind_loader(node: Node) -> list[Node]:
    """A contraction reads each element many times, so only views and casts may be done each time."""
    if node.is_literal:
        return []
    if isinstance(node.op, Gather) and all(start.size == 1 for start in node.operands[1:]):
        return _behind_loader(node.operands[0])
    padding = isinstance(node.op, View) and all(x.is_literal for x in node.operands[1:])
    converts = node.op == Elementwise("convert")
    widening = converts and typical(node.operands[0].nbytes) <= typical(node.nbytes)
    return _behind_loader(node.operands[0]) if padding or widening else [node]


def _demand(graph: Graph, required: set[Node]) -> tuple[dict[Node, float], dict[Node, float]]:
    """How often each element is read: by all readers together, and by the greediest one."""
    total: dict[Node, float] = defaultdict(float)
    most: dict[Node, float] = defaultdict(float)
    for node in reversed(graph.nodes):
        through = only_moves(node) and node not in required
        for operand in set(node.operands):
            each = node.plain_address is not None or isinstance(node.op, Elementwise | Gather)
            share = typical(node.size) / max(typical(operand.size), 1) if each else 1
            if isinstance(node.op, Scatter) and operand is node.operands[1]:
                share = max(typical(node.op.width), 1 + (node.op.chunk != 1))
            total[operand] += share * (total[node] if through else 1)
            most[operand] = max(most[operand], share * (most[node] if through else 1))
    return total, most


def _worth_keeping(graph: Graph, required: set[Node], free: int, cheap_in_bulk: int) -> set[Node]:
    """Nodes that are read repeatedly, and cost more to recompute than to load, and than is `free`."""
    total, most = _demand(graph, required)
    sums = (node for node in graph.nodes if isinstance(node.op, Attention))
    too_large = {x for node in sums for x in weight_nodes(node) if typical(x.size) > 1}
    work: dict[Node, int] = {}
    inputs: dict[Node, frozenset[Node]] = {}
    kept: set[Node] = set()

    def keep(node: Node) -> None:
        work[node], inputs[node] = 0, frozenset([node])
        kept.add(node)

    def once(node: Node) -> int:
        """`work` counts a node for each of its uses."""
        cone = ancestors([node], lambda x: not work[x])
        return sum(map(cost, cone))

    for node in graph.nodes:
        operands = list(dict.fromkeys(node.operands))
        while True:
            inputs[node] = frozenset().union(*(inputs[x] for x in operands))
            widest = max(operands, key=lambda x: len(inputs[x]), default=node)
            if len(inputs[node]) <= MOST_INPUTS or len(inputs[widest]) <= 1:
                break
            required.add(widest)
            keep(widest)
        work[node] = cost(node) + sum(work[x] for x in operands)
        size, nbytes = typical(node.size), typical(node.nbytes)
        loaded = sum(min(typical(x.size), size) * x.dtype.itemsize for x in inputs[node])
        is_bulk = nbytes >= BULK and node.dtype.itemsize >= 4 and loaded < 1.1 * nbytes
        is_widened = loaded < 0.6 * nbytes
        if node in too_large and node not in required:
            continue
        if node in required or work[node] > LARGEST_EXPRESSION:
            keep(node)
        elif (only_moves(node) and len(node.operands) == 1) or not work[node] or total[node] <= 1:
            continue
        elif total[node] * size * work[node] < free and most[node] < 2:
            continue
        elif is_bulk and most[node] < 2 and once(node) <= cheap_in_bulk * (1 + is_widened):
            continue
        elif work[node] > CHEAP or (size > 1 and inputs[node] and most[node] >= 2):
            keep(node)
        elif size > 1 and loaded > 1.5 * nbytes:
            keep(node)
    return kept - required


def _needed_in_several_places(
    graph: Graph, users: dict[Node, list[Node]], required: set[Node], optional: set[Node]
) -> set[Node]:
    """Drops the optional nodes whose readers all meet again, element for element, in one node."""
    home: dict[Node, Node | None] = {}  # The one kept node for whose sake each node is computed.
    work: Counter[Node] = Counter()
    inputs: dict[Node, set[Node]] = defaultdict(set)
    kept = set()
    for node in reversed(graph.nodes):
        homes = {home[user] if _in_step(user, node) else None for user in users[node]}
        root = homes.pop() if len(homes) == 1 else None
        no_room = root is None or work[root] > LARGEST_EXPRESSION or len(inputs[root]) > MOST_INPUTS
        if node in optional and no_room:
            kept.add(node)
        home[node] = root = node if node in kept or node in required else root
        if root is not None:
            work[root] += cost(node)
            inputs[root].update(
                x for x in node.operands if x in required or not (x.is_literal or _in_step(node, x))
            )
    return kept


def _in_step(user: Node, operand: Node) -> bool:
    """The user reads the operand's element at its own position, and no other."""
    return isinstance(user.op, Elementwise | Copy) and user.size == operand.size
