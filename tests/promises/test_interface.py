"""A program written against a release keeps working."""

import pkgutil
from dataclasses import fields

import pytest

from deployments.protocol import Request, Sampling
from tests.promises import surface


def assert_kept(kind, present):
    assert surface.released(kind), "the list of the release is empty"
    assert sorted(surface.released(kind) - set(present)) == []


def test_every_setting_keeps_its_name_its_default_and_its_values():
    assert_kept("setting", surface.settings())


def test_every_command_keeps_its_options_and_its_output():
    assert_kept("command", surface.commands())


@pytest.mark.parametrize(
    ("kind", "describe"),
    [
        ("route", surface.routes),
        ("reply", surface.replies),
        ("log", surface.log),
        ("metric", surface.metrics),
    ],
)
def test_a_server_keeps_its_routes_fields_headers_and_metrics(either_server, kind, describe):
    assert_kept(kind, describe(either_server))


@pytest.mark.parametrize(
    "path", ["deployments.local:app", "deployments.app:build", "deployments.proxy.middlewares"]
)
def test_the_documented_import_paths_resolve(path):
    assert callable(pkgutil.resolve_name(path))


def test_a_logits_processor_is_given_the_same_request():
    request = "id prompt hashes max_tokens sampling stop_tokens salt logprobs priority output"
    sampling = (
        "temperature top_p seed top_k min_p presence_penalty frequency_penalty "
        "repetition_penalty logit_bias min_tokens grammar"
    )
    for kind, names in (Request, request), (Sampling, sampling):
        assert set(names.split()) <= {field.name for field in fields(kind)}
