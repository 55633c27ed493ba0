from setuptools import setup

setup(
    cffi_modules=["src/gingham/pjrt/build.py:builder"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
