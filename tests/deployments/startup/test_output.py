import sys
from pathlib import Path

import pytest

from deployments.config import Settings
from deployments.startup.banner import banner, describe_model
from deployments.startup.ray_output import print_batch

REPLICA = {
    "max_context": 8192,
    "kv_cache_tokens": 50_000,
    "dtype": "bfloat16",
    "ram_cache_bytes": 2**30,
    "disk_cache_bytes": 0,
}


def facts(*replicas):
    settings = Settings(disk_cache_dir="/kv")
    text = banner([settings], [describe_model(settings, Path(), list(replicas), {})], "::1", 80)
    assert "ready at http://[::1]:80/v1" in text and "curl http://[::1]:80/v1/chat" in text
    return [" ".join(line.split()) for line in text.partition("\n\nTry")[0].splitlines()[2:]]


def test_the_banner_gives_what_every_replica_has():
    assert facts(REPLICA, REPLICA | {"kv_cache_tokens": 40_000}) == [
        "context 8,192 tokens",
        "dtype bfloat16",
        "KV cache 40,000 tokens for each replica",
        "RAM tier 1 GiB for each replica",
        "disk tier off",
    ]
    on_disk = REPLICA | {"ram_cache_bytes": 0, "disk_cache_bytes": 2 * 10**12}
    assert facts(on_disk)[3:] == ["RAM tier off", "disk tier 1.8 TiB in /kv"]


def test_the_banner_does_without_descriptions():
    assert facts() == []


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_replicas_warning_shows_and_has_colour_only_on_a_terminal(
    capsys, monkeypatch, is_terminal
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    coloured = "\x1b[1;33mWARNING\x1b[0m slow"
    print_batch({"pid": 7, "actor_name": "Replica", "is_err": True, "lines": [coloured]})
    shown = coloured if is_terminal else "WARNING slow"
    assert capsys.readouterr() == ("", f"(Replica pid=7) {shown}\n")


def test_the_autoscalers_advice_does_not_show(capsys):
    print_batch({"pid": "autoscaler", "is_err": False, "lines": ["Tip: use `ray status`"]})
    assert capsys.readouterr() == ("", "")
