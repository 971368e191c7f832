"""Builds a wheel, and installs it in an environment of its own."""

import shutil
import subprocess
import sys
import sysconfig
import venv

from tests.resources import ROOT


def install_wheel(folder):
    """Return the new environment's Python."""
    source, env = folder / "source", folder / "env"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so")
    )
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-deps", "--no-index"]
    subprocess.run(
        [*pip, "wheel", *offline, "--no-build-isolation", source], cwd=folder, check=True
    )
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
