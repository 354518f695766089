"""The rules of docs/architecture.md: which way imports point, and who touches a cache's fields."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import jkv
from tests.support import ROOT

MODULES = {path.relative_to(ROOT / "jkv"): ast.parse(path.read_text("utf-8")) for path in ROOT.glob("jkv/**/*.py")}
FIELDS = {field.name for field in dataclasses.fields(jkv.KVCache)}
PRIVATE = {name for name in FIELDS if name.startswith("_")}


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def imports(tree):
    names = [f"{node.module}.{alias.name}" for node in nodes(tree, ast.ImportFrom) for alias in node.names]
    return [name.split(".") for name in names if name.startswith("jkv.")]


def writes(tree):
    """The keywords with which the code builds or changes a cache."""
    calls = [call for call in nodes(tree, ast.Call) if re.search(r"\b(replace|KVCache)$", ast.unparse(call.func))]
    return [keyword for call in calls for keyword in call.keywords if keyword.arg in FIELDS]


def setters(tree):
    """The functions that put a caller's array into a field as it is."""
    for function in nodes(tree, ast.FunctionDef):
        rebound = {name.id for name in nodes(function, ast.Name) if isinstance(name.ctx, ast.Store)}
        parameters = {each.arg for each in nodes(function.args, ast.arg)} - rebound
        arrays = [keyword.value for keyword in writes(function) if keyword.arg not in ("_layout", "_probe")]
        if any(ast.unparse(value) in parameters for value in arrays):
            yield function.name


def trespasses(modules):
    inside = [tree for path, tree in modules.items() if path.parts[0] == "cache"]
    forbidden = PRIVATE | {name for tree in inside for name in setters(tree)}
    for path, tree in modules.items():
        if tree not in inside:
            names = [node.attr for node in nodes(tree, ast.Attribute) if ast.unparse(node.value) != "self"]
            names += [node.value for node in nodes(tree, ast.Constant)] + [name[-1] for name in imports(tree)]
            yield from (f"{path} uses {name}" for name in names if name in forbidden)
            yield from (f"{path} writes {keyword.arg}" for keyword in writes(tree))


def test_imports_point_up_the_table_of_the_architecture():
    table = (ROOT / "docs/architecture.md").read_text("utf-8").split("##")[0]
    order = [name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", cell)]
    for path, tree in MODULES.items():
        if not (own := path.parts[0].removesuffix(".py")).startswith("__"):
            assert all(order.index(name[1]) <= order.index(own) for name in imports(tree)), path


def test_only_the_caches_own_folder_touches_its_fields():
    assert not list(trespasses(MODULES))


@pytest.mark.parametrize(
    "code",
    [
        "cache._codes",
        "getattr(cache, '_means')",
        "dataclasses.replace(cache, lengths=n)",
        "from jkv.cache.planted import with_codes",
        "planted.with_codes(cache, codes)",
    ],
)
def test_a_trespass_is_found(code):
    setter = "def with_codes(cache, codes): return dataclasses.replace(cache, _codes=codes)"
    assert list(trespasses({Path("cache/planted.py"): ast.parse(setter), Path("step/planted.py"): ast.parse(code)}))


def test_back_ends_never_get_a_cache():
    for path, tree in MODULES.items():
        assert path.parts[0] != "backends" or "KVCache" not in [name[-1] for name in imports(tree)], path


def test_everything_public_has_a_docstring():
    for module in (jkv, jkv.flax, jkv.mlx, jkv.models, jkv.sglang):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                assert not (inspect.getdoc(value) or name).startswith(name), name
