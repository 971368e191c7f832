"""The docs name only what exists."""

import json
import re

import pytest

from cache.chunks import ChunkPlanner
from cache.groups import KVLayout
from cache.hashing import BlockHasher
from cache.profile import Profile
from cache.rates import Rates
from cache.slots import Slot
from router.explanation import explain
from router.messages import Load
from router.policy import Prompt
from router.pricing import Warmslot
from router.router import Router
from tests.resources import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = ("benchmarks", "cache", "dashboards", "deployments", "docs", "router", "tests")
ENGINES = ROOT / "deployments/engines"
STARTS = (ROOT, ROOT / "deployments", ENGINES / "vllm_engine", ENGINES / "torch_engine/native/c")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def is_ours(name):
    """Tell our files from a model's or a user's, such as `config.json`."""
    in_our_folder = "/" in name and name.partition("/")[0] in FOLDERS
    return in_our_folder or name.endswith((".py", ".c", ".h"))


@each_page
def test_every_file_that_a_page_names_exists(page):
    text = page.read_text()
    names = [name.rstrip("/") for name in re.findall(r"`([\w./-]+)`", text) if is_ours(name)]
    names += [f"{name.replace('.', '/')}.py" for name in re.findall(r"python -m ([\w.]+)", text)]
    assert [n for n in names if not any((folder / n).exists() for folder in STARTS)] == []


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], target


def test_the_worked_example_is_what_the_router_answers():
    [shown] = re.findall(r"```json(.+?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    router = Router(16, 0.5, Warmslot())
    rates = Rates(1 / 1000, peer=1 / 10_000, profile=Profile(token_s=1 / 1000))
    for name in "ab":
        router.replicas[name] = index = router.new_index(name)
        index.planner = ChunkPlanner(KVLayout.dense(16), 256)
        index.rates, index.slots = rates, [Slot(0)]
    prompt, busy = Prompt("r", BlockHasher(16).hash(range(2000)), 2000), router.replicas["a"]
    busy.device.update(prompt.hashes[:100])
    busy.load = Load(num_running=2, queue=(range(1000),))
    answer = json.dumps(explain(router.decide(prompt, 0), 16))
    assert json.loads(answer, parse_float=lambda text: round(float(text), 2)) == json.loads(shown)
    busy.load = Load(num_running=6, queue=(range(1000),))
    assert explain(router.decide(prompt, 0), 16)["pull"] == {"replica": "a", "tokens": 1536}
