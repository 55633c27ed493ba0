"""Kernels as pipelines. A binary holds their SPIR-V, and what the driver's pipeline cache made of it."""

import pickle
from collections.abc import Iterable

from gingham.base.errors import DeviceError, DeviceLostError
from gingham.devices.driver import BuildError
from gingham.devices.native import lib
from gingham.devices.spirv.assembler import Shader
from gingham.devices.vulkan.api import COMPUTE_STAGE, NULL, ffi, new
from gingham.devices.vulkan.context import Context

UNOPTIMISED, FULL_SUBGROUPS = 1, 2


def create_layout(context: Context) -> int:
    """All kernels have the same."""
    ranges = ffi.new("PushConstantRange *", [COMPUTE_STAGE, 0, lib.PUSHED_BYTES])
    return context.create(
        context, "PipelineLayout", pushConstantRangeCount=1, pPushConstantRanges=ranges
    )


class Pipelines:
    """Each is made when it is first needed."""

    def __init__(
        self, context: Context, layout: int, shaders: Iterable[Shader], optimise: bool, cache: bytes
    ) -> None:
        self.context, self.layout, self._optimise = context, layout, optimise
        self.shaders, self._made = {x.name: x for x in shaders}, dict[str, int]()
        self._cache = context.create(
            self, "PipelineCache", initialDataSize=len(cache), pInitialData=ffi.from_buffer(cache)
        )

    def binary(self) -> bytes:
        ask = "vkGetPipelineCacheData", self.context.handle, self._cache, ffi.new("size_t *")
        self.context.call(*ask, NULL)
        self.context.call(*ask, data := ffi.new("char[]", ask[-1][0]))
        return pickle.dumps((list(self.shaders.values()), ffi.buffer(data, ask[-1][0])[:]))

    def get(self, name: str) -> int:
        """Raises BuildError."""
        if name not in self.shaders:
            raise BuildError(f"there is no entry point {name}")
        if name not in self._made:
            try:
                self._made[name] = self._create(self.shaders[name])
            except DeviceLostError:
                raise
            except DeviceError as error:
                raise BuildError(str(error)) from None
        return self._made[name]

    def _create(self, shader: Shader) -> int:
        context, code = self.context, ffi.from_buffer(shader.code)
        module = context.create(code, "ShaderModule", codeSize=len(shader.code), pCode=code)
        stage = new(
            "PipelineShaderStageCreateInfo",
            stage=COMPUTE_STAGE,
            module=module,
            pName=ffi.new("char[]", shader.name.encode()),
        )
        if shader.uses_subgroups:
            stage.flags = FULL_SUBGROUPS
            stage.pNext = size = new("PipelineShaderStageRequiredSubgroupSizeCreateInfo")
            size.requiredSubgroupSize = context.card.subgroup
        flags = 0 if self._optimise else UNOPTIMISED
        info = new("ComputePipelineCreateInfo", flags=flags, stage=stage[0], layout=self.layout)
        made = ffi.new("Handle *")
        context.call("vkCreateComputePipelines", context.handle, self._cache, 1, info, NULL, made)
        return context.own(self, "vkDestroyPipeline", made[0])
