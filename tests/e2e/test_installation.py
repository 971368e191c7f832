"""An installed copy serves from outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv

from benchmarks.server import free_port, local_command, run_server
from tests.resources import MODEL, ROOT


def test_an_installed_wheel_serves_a_chat(tmp_path):
    source, env = tmp_path / "source", tmp_path / "env"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-deps", "--no-index"]
    subprocess.run(
        [*pip, "wheel", *offline, "--no-build-isolation", source], cwd=tmp_path, check=True
    )
    shutil.rmtree(source)
    venv.create(env)
    python = env / "bin" / "python"
    subprocess.run(
        [*pip, "--python", python, "install", *offline, *tmp_path.glob("*.whl")], check=True
    )
    # Borrow the dependencies. A path in a .pth file brings no editable install along.
    [site_packages] = env.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    port = free_port()
    command = [python, *local_command(port=port, replicas=1)]
    with run_server(command, port, cwd=tmp_path) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.openai.chat.completions.create(
            model=MODEL, messages=messages, max_tokens=12, temperature=0
        )
    assert "Paris" in reply.choices[0].message.content
