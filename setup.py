"""Builds the CPU kernels, once for each instruction set. The rest is in pyproject.toml.

A build that fails, for want of a compiler, is left out, and the engine does without.
WARMSLOT_KERNELS may name the only builds to make, with commas between them.
"""

import os
import platform
from pathlib import Path

from setuptools import Extension, setup

PACKAGE = "deployments.engines.torch_engine.native"
SOURCES = Path(*PACKAGE.split("."), "c")
COMMON = (
    "-std=gnu11 -O3 -g0 -fno-wrapv -fno-strict-aliasing -ffp-contract=fast -fvisibility=hidden "
    "-fno-math-errno -pthread"
)
AVX2 = "-DLANES=8 -mavx2 -mfma -mf16c"
AVX512 = "-DLANES=16 -mavx2 -mfma -mf16c -mavx512f -mavx512bw"
X86 = {
    "avx2": AVX2,
    "avx_vnni": f"{AVX2} -mavxvnni",
    "avx512": AVX512,
    "avx512_vnni": f"{AVX512} -mavx512vnni",
    "avx512_bf16": f"{AVX512} -mavx512vnni -mavx512bf16",
}
ARM = {"neon": "-DLANES=4 -march=armv8.2-a+dotprod"}

if __name__ == "__main__":  # The tests read the flags.
    builds = ARM if platform.machine() in ("aarch64", "arm64") else X86
    wanted = os.environ.get("WARMSLOT_KERNELS", ",".join(builds)).replace(",", " ").split()
    if unknown := set(wanted) - builds.keys():
        raise SystemExit(f"WARMSLOT_KERNELS names {min(unknown)}: choose from {', '.join(builds)}")
    setup(
        ext_modules=[
            Extension(
                f"{PACKAGE}._{name}",
                sources=sorted(map(str, SOURCES.glob("*.c"))),
                depends=sorted(map(str, SOURCES.rglob("*.h"))),
                extra_compile_args=f"{COMMON} {flags}".split(),
                extra_link_args=["-pthread"],
                libraries=["m"],
                optional=True,
            )
            for name, flags in builds.items()
            if name in wanted
        ]
    )
