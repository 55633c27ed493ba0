"""Renders the kernel IR as SPIR-V's text form. `legalise` has already removed what the device lacks.

Vulkan wants structured control flow: each branch and loop names the block in which its paths merge.
The IR has only `if` and `for`, so each is a fixed pattern of blocks.
"""

from collections.abc import Sequence

from gingham.base.dtypes import BOOL, U32
from gingham.base.target import Dialect
from gingham.devices.spirv.buffers import Buffers
from gingham.devices.spirv.lowering import ShaderIntegers
from gingham.devices.spirv.matrices import Matrices
from gingham.devices.spirv.module import SpirvModule
from gingham.devices.spirv.values import Values
from gingham.graph.index import Index
from gingham.kernels import ir

WORKGROUP_SCOPE = 2
ORDERS_LOCAL_MEMORY, PUBLISHES = 0x108, 0x6000
"""Memory semantics: AcquireRelease with WorkgroupMemory, and MakeAvailable with MakeVisible."""

HINTS = {0: "None", 1: "DontUnroll"}


def render(kernel: ir.Kernel, name: str, dialect: Dialect, unroll: bool = True) -> str:
    renderer = _SpirvRenderer(kernel := ShaderIntegers(kernel).rewritten(), dialect, unroll)
    renderer.block(kernel.body)
    return renderer.m.text(name, kernel.item.extent)


class _SpirvRenderer:
    def __init__(self, kernel: ir.Kernel, dialect: Dialect, unroll: bool) -> None:
        self.m, self.unroll, self._loop_ends = SpirvModule(), unroll, list[str]()
        if any(isinstance(x, ir.OnMatrices) for x in ir.walk(kernel.body)):
            self.m.capabilities |= {"CooperativeMatrixKHR", "VulkanMemoryModel"}
        if dialect.float_controls:
            self.m.capabilities.add("FloatControls2")
        assigned = {x.variable for x in ir.walk(kernel.body) if isinstance(x, ir.Assign)}
        self.values = values = Values(self.m, kernel.index_dtype, assigned)
        self.buffers = Buffers(values, kernel, dialect.int64)
        self.matrices = Matrices(self.buffers)
        group, _, values.unknown_zero = values.unpack(self._built_in("WorkgroupId", 3), U32, 3)
        group = self.m.value(
            "IAdd", self.m.type(U32), self.buffers.first_group, group, name="group"
        )
        item = self._item(kernel.subgroup)
        for variable, value in ((kernel.group, group), (kernel.item, item)):
            values.define(variable, values.converted(value, U32, kernel.index_dtype))

    def _item(self, subgroup: int) -> str:
        """Vulkan does not say which items form a subgroup, so they are numbered by their subgroups."""
        if not subgroup:
            return self._built_in("LocalInvocationIndex")
        m, kind = self.m, self.m.type(U32)
        m.capabilities.add("GroupNonUniform")
        first = m.value("IMul", kind, self._built_in("SubgroupId"), m.constant(subgroup))
        return m.value(
            "IAdd", kind, first, self._built_in("SubgroupLocalInvocationId"), name="item"
        )

    def _built_in(self, name: str, lanes: int = 1) -> str:
        m, kind = self.m, self.m.type(U32, lanes)
        return m.value("Load", kind, m.global_variable(name, "Input", kind, f"BuiltIn {name}"))

    def block(self, body: Sequence[ir.Statement]) -> None:
        values = self.values
        values.known = values.known.new_child()
        for statement in body:
            self._statement(statement)
        values.known = values.known.parents

    def _statement(self, statement: ir.Statement) -> None:
        values, buffers = self.values, self.buffers
        match statement:
            case ir.Let(result):
                values.declare(result, values.expression(statement))
            case ir.Assign(variable, value):
                values.assign(variable, values.operand(value, variable.lanes))
            case ir.Position(result, index):
                values.declare(result, values.index(index))
            case ir.Define(variable, Index() as index):
                values.define(variable, values.index(index))
            case ir.Define(variable, ir.Register() | ir.Literal() as source):
                values.define(variable, values.operand(source))
            case ir.Load(result):
                values.declare(result, buffers.load(statement))
            case ir.LoadWords(result):
                values.declare(result, buffers.load_words(statement))
            case _ if isinstance(statement, ir.OnMatrices):
                self.matrices.emit(statement)
            case ir.Store():
                buffers.store(statement)
            case ir.Patch():
                buffers.patch(statement)
            case ir.Atomic():
                buffers.report(statement)
            case ir.Loop():
                self._loop(statement)
            case ir.If():
                self._branch(statement)
            case ir.Keyword(word):
                self._keyword(word)

    def _branch(self, branch: ir.If) -> None:
        m, condition = self.m, self.values.operand(branch.condition)
        then, end = m.fresh("then"), m.fresh("end_if")
        otherwise = m.fresh("else") if branch.otherwise else end
        m.emit("SelectionMerge", end, "None")
        m.emit("BranchConditional", condition, then, otherwise)
        for label, body in ((then, branch.body), (otherwise, branch.otherwise)):
            if label != end:
                m.label(label)
                self.block(body)
                m.emit("Branch", end)
        m.label(end)

    def _loop(self, loop: ir.Loop) -> None:
        m, values, name = self.m, self.values, loop.variable.name
        self.buffers.load_addresses(loop)
        kind, stop = m.type(values.index_dtype), values.index(loop.stop)
        m.emit("Store", counter := m.variable(f"next_{name}", kind), values.index(loop.start))
        head, body, again, end = map(m.fresh, ("for", "do", "continue", "end_for"))
        m.emit("Branch", head)
        m.label(head)
        values.define(loop.variable, now := m.value("Load", kind, counter, name=name))
        goes_on = m.value("SLessThan", m.type(BOOL), now, stop)
        m.emit("LoopMerge", end, again, HINTS.get(loop.unroll * self.unroll, "Unroll"))
        m.emit("BranchConditional", goes_on, body, end)
        m.label(body)
        self._loop_ends.append(end)
        self.block(loop.body)
        self._loop_ends.pop()
        m.emit("Branch", again)
        m.label(again)
        step = m.constant(loop.step, values.index_dtype)
        m.emit("Store", counter, m.value("IAdd", kind, now, step))
        m.emit("Branch", head)
        m.label(end)

    def _keyword(self, word: str) -> None:
        m = self.m
        if word == "barrier":
            scope = m.constant(WORKGROUP_SCOPE)
            semantics = m.constant(ORDERS_LOCAL_MEMORY | PUBLISHES * self.buffers.is_ordered)
            return m.emit("ControlBarrier", scope, scope, semantics)
        m.emit(*(("Return",) if word == "return" else ("Branch", self._loop_ends[-1])))
        m.label(m.fresh("unreached"))
