import re

import pytest

from deployments.config import LocalSettings, Settings, StartupError, parse_settings
from tests.resources import ROOT


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"replica": "2"}, "unknown setting 'replica': did you mean 'replicas'"),
        ({"KV-CACHE-TOKENS": "2"}, "did you mean 'kv_cache_tokens'"),
        ({"block_size": "24"}, "block_size='24': must be a power of two"),
        ({"slots": "many"}, "slots='many'"),
        ({"slot_prompt_similarity": "nan"}, "slot_prompt_similarity"),
        ({"kv_cache_tokens": 100, "max_context": 100}, "max_context is above the 96 tokens"),
        ({"kv_cache_tokens": 8}, "kv_cache_tokens holds no block"),
        ({"ram_cache": True}, "ram_cache: it needs a value"),
        ({"host": "::"}, "host needs port"),
    ],
)
def test_a_bad_setting_is_named(args, message):
    with pytest.raises(StartupError, match=message):
        parse_settings(Settings, args)


def test_text_and_yaml_values_mean_the_same():
    text = parse_settings(Settings, {"replicas": "3", "dtype": "Float32", "revision": "123"})
    typed = parse_settings(Settings, {"replicas": 3, "dtype": "float32", "revision": 123})
    assert text.model_dump() == typed.model_dump()


def test_an_empty_value_is_the_default_and_stray_spaces_are_dropped():
    settings = parse_settings(Settings, {"slots": None, "engine": None, "model": " a/b\u00a0"})
    assert (settings.slots, settings.engine, settings.model) == (256, "auto", "a/b")


def test_the_documented_settings_are_the_real_ones():
    rows = re.findall(
        r"^\| ((?:`\w+`(?:, )?)+) \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE
    )
    assert set(re.findall(r"`(\w+)`", "".join(rows))) == set(LocalSettings.model_fields)
