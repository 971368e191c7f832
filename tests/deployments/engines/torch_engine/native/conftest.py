import subprocess
from pathlib import Path

import pytest
import torch

from deployments.engines.torch_engine import runner
from deployments.engines.torch_engine.native import builds
from deployments.engines.torch_engine.native.library import Library
from tests.resources import unavailable

FEATURES = torch.cpu.get_capabilities()
RUNNABLE = [name for name, needs in builds.BUILDS.items() if all(map(FEATURES.get, needs))]
EMULATED = "avx512_bf16 on avx2"


@pytest.fixture(autouse=True)
def needs_avx2():
    if not RUNNABLE:
        pytest.skip("needs AVX2")


@pytest.fixture(scope="session", params=[*RUNNABLE, EMULATED] if RUNNABLE else [])
def library(request, tmp_path_factory):
    if request.param == EMULATED:
        path = tmp_path_factory.mktemp("build") / "kernels.so"
        flags = "-shared -fPIC -O0 -w -mavx2 -mfma -mf16c -pthread -DLANES=16 -DBF16_DOT=1"
        sources = Path(builds.__file__).parent.glob("c/*.c")
        try:
            subprocess.run(["cc", *flags.split(), *sources, "-lm", "-o", path], check=True)
        except FileNotFoundError:
            unavailable("there is no C compiler")
        return Library(str(path))
    library = builds.load(request.param)
    if isinstance(library, str):
        assert "not built" in library
        unavailable(library)
    return library


@pytest.fixture
def native_runner(library, monkeypatch):
    def make(folder, dtype="float16"):
        with monkeypatch.context() as patch:
            patch.setattr(runner, "choose_library", lambda *_: library)
            return runner.ModelRunner(folder, "cpu", dtype)

    return make
