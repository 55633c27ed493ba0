"""Stands in for CUDA, so that scripts that were written for it need no edit."""
