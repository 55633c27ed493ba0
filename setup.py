from setuptools import setup

setup(
    cffi_modules=[
        "src/gingham/frontends/pjrt/build.py:builder",
        "src/gingham/devices/build.py:builder",
        "src/gingham/devices/build.py:vulkan",
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
