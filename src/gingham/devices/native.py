"""The compiled part of the drivers."""

from gingham.base.native import load

ffi, lib = load("gingham.devices._launch_loop")
