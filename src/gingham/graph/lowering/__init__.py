"""Array operations, written in terms of the IR's few kinds of node.

Whatever is built here gets kernels, fusion and checks without any of them knowing about it.
"""
