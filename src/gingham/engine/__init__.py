"""Compiles programs and calls them."""
