"""Holds programs to torch's own CPU kernels, and finds the operation at fault if they differ."""
