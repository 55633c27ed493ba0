"""SPIR-V, the language of Vulkan's kernels.

The renderer writes the text form that Khronos's own tools read, so that a kernel can be dumped and
edited. The assembler turns that into words. Users need no shader compiler.
"""
