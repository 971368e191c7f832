import shutil

from deployments.app import resolve
from deployments.config import Settings


def test_a_model_is_checked_before_its_weights_are_fetched(model_dir, tmp_path):
    shutil.copytree(
        model_dir, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    settings = resolve(Settings(model=str(tmp_path), device="cpu"))
    assert (settings.device, settings.replicas) == ("cpu", 2)
