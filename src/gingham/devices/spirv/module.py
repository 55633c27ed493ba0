"""A SPIR-V module as it is written: its sections, and each type and constant declared once."""

import itertools
from collections import Counter

import numpy as np

from gingham.base.dtypes import BF16, BOOL, F16, F32, F64, U32, DType, bits, is_float

EXTENSIONS = {
    "CooperativeMatrixKHR": "SPV_KHR_cooperative_matrix",
    "CooperativeMatrixConversionsNV": "SPV_NV_cooperative_matrix2",
    "CooperativeMatrixPerElementOperationsNV": "SPV_NV_cooperative_matrix2",
    "BFloat16TypeKHR": "SPV_KHR_bfloat16",
    "FloatControls2": "SPV_KHR_float_controls2",
}
"""The other capabilities are part of SPIR-V 1.5."""
FLOAT_CAPABILITIES = {F16: "Float16", BF16: "BFloat16TypeKHR", F64: "Float64"}
INTEGER_CAPABILITIES = {8: "StorageBuffer8BitAccess", 16: "StorageBuffer16BitAccess", 64: "Int64"}
EXACT_FLOAT16 = ("DenormPreserve", "RoundingModeRTE", "SignedZeroInfNanPreserve")
"""Each is a capability, a mode of execution, and a property of devices."""
_IN_AN_ID = str.maketrans({"-": "m", ".": "_", "+": None})


class SpirvModule:
    def __init__(self) -> None:
        self.capabilities = {"Shader", "PhysicalStorageBufferAddresses"}
        self.code: list[str] = []
        self.functions: list[str] = []
        """The lines of any beside the main one."""
        self._declarations: dict[str, str] = {}
        self._types: dict[tuple[DType, int], str] = {}
        self._decorations: list[str] = []
        self._interface: list[str] = []
        self._variables: list[str] = []
        self._numbers, self._names = itertools.count(1), Counter[str]()

    def fresh(self, name: str = "") -> str:
        """An id that nothing else has."""
        if not name:
            return f"%{next(self._numbers)}"
        self._names[name] += 1
        return f"%{name}" if self._names[name] == 1 else f"%{name}_{self._names[name]}_"

    # Declarations

    def declare(self, name: str, text: str, *decorations: str) -> str:
        """A decoration that starts with a number is that of a member."""
        if name not in self._declarations:
            self._declarations[name] = text
            for x in decorations:
                self._decorations.append(f"Op{'Member' * x[0].isdigit()}Decorate {name} {x}")
        return name

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if (dtype, lanes) not in self._types:
            self._types[dtype, lanes] = self._new_type(dtype, lanes)
        return self._types[dtype, lanes]

    def _new_type(self, dtype: DType, lanes: int) -> str:
        if lanes > 1:
            scalar = self.type(dtype)
            return self.declare(f"{scalar}x{lanes}", f"OpTypeVector {scalar} {lanes}")
        if dtype == BOOL:
            return self.declare("%bool", "OpTypeBool")
        name, width = f"%{dtype.name}", bits(dtype)
        if is_float(dtype):
            self.capabilities.add(FLOAT_CAPABILITIES.get(dtype, "Shader"))
            return self.declare(name, f"OpTypeFloat {width}" + " BFloat16KHR" * (dtype == BF16))
        self.capabilities.add(INTEGER_CAPABILITIES.get(width, "Shader"))
        return self.declare(name, f"OpTypeInt {width} {int(dtype.kind == 'i')}")

    def pointer(self, space: str, pointee: str) -> str:
        return self.declare(f"{pointee}_in_{space}", f"OpTypePointer {space} {pointee}")

    def constant(self, value: float, dtype: DType = U32, lanes: int = 1) -> str:
        """It must be finite."""
        if lanes > 1:
            scalar, vector = self.constant(value, dtype), self.type(dtype, lanes)
            parts = f" {scalar}" * lanes
            return self.declare(f"{scalar}_x{lanes}", f"OpConstantComposite {vector}{parts}")
        kind = self.type(dtype)
        if dtype == BOOL:
            return self.declare(f"%{bool(value)}".lower(), f"OpConstant{bool(value)} {kind}")
        number = np.float32(value) if dtype == F32 else float(value) if dtype == F64 else int(value)
        name = f"{kind}_{number!s}".translate(_IN_AN_ID)
        return self.declare(name, f"OpConstant {kind} {number!s}")

    def global_variable(self, name: str, space: str, kind: str, *decorations: str) -> str:
        self._interface.append(name := self.fresh(name))
        return self.declare(name, f"OpVariable {self.pointer(space, kind)} {space}", *decorations)

    def variable(self, name: str, kind: str) -> str:
        pointer = self.pointer("Function", kind)
        self._variables.append(f"  {(name := self.fresh(name))} = OpVariable {pointer} Function")
        return name

    # Instructions

    def emit(self, op: str, *operands: object) -> None:
        self.code.append(" ".join([f"  Op{op}", *map(str, operands)]))

    def value(self, op: str, kind: str, *operands: object, name: str = "") -> str:
        result = self.fresh(name)
        self.code.append(" ".join([f"  {result} = Op{op} {kind}", *map(str, operands)]))
        return result

    def label(self, name: str) -> None:
        self.code.append(f"{name} = OpLabel")

    def _float_modes(self) -> list[str]:
        """The newer control replaces one older mode. Mesa heeds it only for types that are named."""
        modes = []
        if "FloatControls2" in self.capabilities:
            self.capabilities.discard("SignedZeroInfNanPreserve")
            none = self.constant(0)
            for kind in (f"%{x.name}" for x in (F16, F32, F64)):
                if kind in self._declarations:
                    modes.append(f"OpExecutionModeId %main FPFastMathDefault {kind} {none}")
        wanted = (x for x in EXACT_FLOAT16 if x in self.capabilities)
        return modes + [f"OpExecutionMode %main {x} 16" for x in wanted]

    def text(self, name: str, group_size: int) -> str:
        void = self.declare("%void", "OpTypeVoid")
        signature = self.declare("%signature", f"OpTypeFunction {void}")
        modes = self._float_modes()
        capabilities = sorted(self.capabilities)
        extensions = dict.fromkeys(EXTENSIONS[x] for x in capabilities if x in EXTENSIONS)
        model = "Vulkan" if "VulkanMemoryModel" in capabilities else "GLSL450"
        lines = [
            *(f"OpCapability {x}" for x in capabilities),
            *(f'OpExtension "{x}"' for x in extensions),
            '%glsl = OpExtInstImport "GLSL.std.450"',
            f"OpMemoryModel PhysicalStorageBuffer64 {model}",
            f'OpEntryPoint GLCompute %main "{name}" {" ".join(self._interface)}',
            f"OpExecutionMode %main LocalSize {group_size} 1 1",
            *modes,
            *self._decorations,
            *(f"{name} = {text}" for name, text in self._declarations.items()),
            *self.functions,
            f"%main = OpFunction {void} None {signature}",
            "%entry = OpLabel",
            *self._variables,
            *self.code,
            "  OpReturn",
            "OpFunctionEnd\n",
        ]
        return "\n".join(lines)
