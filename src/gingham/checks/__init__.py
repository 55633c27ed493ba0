"""Checks the device against the reference while it works, and repairs what it gets wrong."""
