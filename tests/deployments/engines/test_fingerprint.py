import pytest

from deployments.engines.fingerprint import fingerprint


def folder(path, files):
    path.mkdir()
    for name, content in {"config.json": "{}", **files}.items():
        (path / name).write_text(content)
    return path


@pytest.mark.parametrize("name", ["pytorch_model.bin", "consolidated.00.pth", "model.gguf"])
@pytest.mark.parametrize(
    ("beside", "prefers_pickles", "differs"),
    [({}, False, True), ({"a.safetensors": ""}, True, True), ({"a.safetensors": ""}, False, False)],
)
def test_other_weights_count_whenever_they_may_be_the_ones_that_are_loaded(
    tmp_path, name, beside, prefers_pickles, differs
):
    first, second = (folder(tmp_path / weights, {name: weights, **beside}) for weights in "ab")
    assert (fingerprint(first, prefers_pickles) != fingerprint(second, prefers_pickles)) == differs
