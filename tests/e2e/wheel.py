"""Builds a wheel, and installs it in an environment of its own."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

from tests.deployments.engines.torch_engine.native.conftest import RUNNABLE
from tests.resources import ROOT


def install_wheel(folder):
    """Return the new environment's Python."""
    source, env = folder / "source", folder / "env"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so")
    )
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-deps", "--no-index"]
    only_fastest = os.environ | {"WARMSLOT_KERNELS": ",".join(RUNNABLE[:1])}
    command = [*pip, "wheel", *offline, "--no-build-isolation", source]
    subprocess.run(command, cwd=folder, env=only_fastest, check=True)
    shutil.rmtree(source)
    venv.create(env)
    python = env / "bin" / "python"
    subprocess.run(
        [*pip, "--python", python, "install", *offline, *folder.glob("*.whl")], check=True
    )
    # Borrow the dependencies. A path in a .pth file brings no editable install along.
    [site_packages] = env.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python
