"""Only the optional C kernels are here; everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "impls.kernels._native",
    ["impls/kernels/native.c"],
    depends=sorted(glob("impls/kernels/native*.h")),
    extra_compile_args=["-O3", "-std=gnu11", "-pthread", "-fno-math-errno", "-Wno-psabi"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    optional=True,  # with no compiler the install still succeeds, and the losses use torch ops
)
setup(ext_modules=[native])
