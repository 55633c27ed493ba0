"""Buffers, builds and launches."""
