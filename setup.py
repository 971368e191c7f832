"""Builds the CPU kernels, once for each instruction set. The rest is in pyproject.toml.

A build that fails, for want of a compiler or an x86 CPU, is left out, and the engine does without.
"""

from pathlib import Path

from setuptools import Extension, setup

PACKAGE = "deployments.engines.torch_engine.native"
SOURCES = Path(*PACKAGE.split("."), "c")
COMMON = (
    "-std=gnu11 -O3 -g0 -fno-wrapv -fno-strict-aliasing -ffp-contract=fast -fvisibility=hidden "
    "-pthread -mavx2 -mfma -mf16c"
)
BUILDS = {
    "avx2": "-DLANES=8 -DBF16_DOT=0",
    "avx512": "-DLANES=16 -DBF16_DOT=0 -mavx512f",
    "avx512_bf16": "-DLANES=16 -DBF16_DOT=1 -mavx512f -mavx512bw -mavx512bf16",
}

setup(
    ext_modules=[
        Extension(
            f"{PACKAGE}._{name}",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=f"{COMMON} {flags}".split(),
            extra_link_args=["-pthread"],
            libraries=["m"],
            optional=True,
        )
        for name, flags in BUILDS.items()
    ]
)
