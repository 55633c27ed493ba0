"""A NumPy interpreter of the IR: the checks' oracle, the constant folder and the host fallback."""
