"""Runs first in the tests' own process, and in each that they start."""

import gc

# With the frameworks loaded, Python's usual rate of collections takes a tenth of the time.
gc.set_threshold(20_000)
