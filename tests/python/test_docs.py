"""The pages' links, the files that they name, and the examples that no other test runs."""

import inspect
import re

import pytest

import onepass
from support import ROOT, documented_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = (".ci", "bench", "docs", "examples", "include", "integrations", "python", "src", "tests")
# In the examples, and in other projects.
NOT_OURS = {"cuda.h", "nvrtc.h", "hopper/test_flash_attn.py", "tests/test_flash_attn.py"}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def links_of(page):
    return [x for x in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)) if "://" not in x]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def files():
    return [path.as_posix() for folder in FOLDERS for path in (ROOT / folder).rglob("*")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_points_only_to_what_exists(page, files):
    for link in links_of(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
    named = re.findall(r"`([\w/.]+\.(?:[ch]pp|h|cuh|glsl|comp|inc|pyi?|md))`", prose_of(page))
    missing = {name for name in named if not any(x.endswith(f"/{name}") for x in files)}
    assert not missing - NOT_OURS


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links_of(PAGES[0]))


def test_the_documented_signature():
    documented = documented_examples("python.md")[0].replace("onepass.", "def ").strip()
    scope = {}
    exec(f"{documented}: pass", scope)
    parameters = inspect.signature(onepass.attention).parameters.values()
    bare = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters]
    assert list(inspect.signature(scope["attention"]).parameters.values()) == bare


def test_the_example_of_a_packed_batch():
    scope = {}
    exec(documented_examples("python.md")[1], scope)
    assert scope["out"].shape == (600, 8, 64)


def test_the_examples_of_training_agree():
    by_autograd, without = documented_examples("training.md")
    scope = {}
    exec(by_autograd, scope)
    scope["dout"] = scope["q"].new_ones(scope["q"].shape)
    exec(without, scope)
    assert all(scope[name].grad.equal(scope[f"d{name}"]) for name in "qkv")
