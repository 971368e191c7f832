"""Each build that this CPU runs, the generic one, NEON under qemu, and AddressSanitizer's."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import setup
from deployments.engines.torch_engine import runner
from deployments.engines.torch_engine.native import builds
from deployments.engines.torch_engine.native.library import Library
from tests.deployments.engines.torch_engine.native.hosted import Hosted
from tests.resources import ROOT, unavailable

FEATURES = torch.cpu.get_capabilities()
RUNNABLE = [name for name, needs in builds.BUILDS.items() if all(map(FEATURES.get, needs))]
GENERIC = "generic"  # with 16 lanes and bfloat16 products, so that any machine tests that logic
NEON = "neon under qemu"
SANITISED = [f"{name} sanitised" for name in dict.fromkeys(RUNNABLE[:1] + RUNNABLE[-1:])]
HOSTED = [NEON, *SANITISED]
LOADED = [*RUNNABLE, GENERIC]
FLAGS = setup.X86 | setup.ARM


def built_for(names):
    return pytest.mark.parametrize("library", names, indirect=True)


def program(name):
    return shutil.which(name) or unavailable(f"{name} is not installed")


@pytest.fixture(autouse=True)
def needs_kernels():
    if not RUNNABLE:
        pytest.skip("no build runs on this CPU")


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """Return a function from a name to its library. The test workers share what is compiled."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    hosts = {}

    def compile_once(name, compiler, flags, *more):
        path, sources = folder / name.replace(" ", "-"), ROOT / setup.SOURCES
        options = [*f"{setup.COMMON} {flags}".split(), "-w", f"-I{sources}", "-o", path]
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                command = [program(compiler), *options, *more, *sources.glob("*.c"), "-lm"]
                subprocess.run(command, check=True)
        return str(path)

    def generic(lanes):
        flags = f"-O0 -shared -fPIC -DGENERIC -DLANES={lanes} -DBF16_DOT=1"
        return Library(compile_once(f"generic {lanes}", "cc", flags))

    def host(name):
        source = Path(__file__).with_name("host.c")
        if name == NEON:
            built = compile_once(name, "aarch64-linux-gnu-gcc", f"{FLAGS['neon']} -static", source)
            library, command = generic(4), [program("qemu-aarch64"), "-cpu", "neoverse-n1", built]
        else:
            flags = f"{FLAGS[name.split()[0]]} -O0 -fsanitize=address"
            library = Library(str(find(name.split()[0]).path))
            command = [compile_once(name, "cc", flags, source)]
        library.c = Hosted(command, library)
        return library

    def find(name):
        if name == GENERIC:
            return generic(16)
        if name in HOSTED:
            return hosts.get(name) or hosts.setdefault(name, host(name))
        library = builds.load(name, True)
        if isinstance(library, str):
            assert "not built" in library
            unavailable(library)
        return library

    yield find
    for library in hosts.values():
        library.c.close()


@pytest.fixture
def library(request, libraries):
    """The fastest build, unless the test is `built_for` others."""
    return libraries(getattr(request, "param", RUNNABLE[0]))


@pytest.fixture
def native_runner(library, monkeypatch):
    def make(folder, dtype="float16", quantization=None):
        with monkeypatch.context() as patch:
            patch.setattr(runner, "choose_library", lambda *_: library)
            return runner.ModelRunner(folder, "cpu", dtype, quantization)

    return make
