"""The rules of docs/architecture.md: which way imports point, and who writes a cache's fields."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import jkv

ROOT = Path(__file__).parent.parent
MODULES = {path.relative_to(ROOT / "jkv"): ast.parse(path.read_text()) for path in ROOT.glob("jkv/**/*.py")}


def test_imports_point_up_the_table_of_the_architecture():
    table = (ROOT / "docs/architecture.md").read_text("utf-8").split("##")[0]
    order = [name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", cell)]
    for path, tree in MODULES.items():
        if (own := path.parts[0].removesuffix(".py")).startswith("__"):
            continue
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            for name in (f"{node.module}.{alias.name}".split(".") for alias in node.names):
                assert name[0] != "jkv" or order.index(name[1]) <= order.index(own), (path, name)


def test_only_the_state_writes_a_caches_fields():
    private = {field.name for field in dataclasses.fields(jkv.KVCache) if field.name.startswith("_")}
    writers = {
        path.parts[0] for path, tree in MODULES.items() for node in ast.walk(tree) if getattr(node, "arg", 0) in private
    }
    assert writers == {"state"}


def test_everything_public_has_a_docstring():
    for module in (jkv, jkv.flax, jkv.mlx, jkv.models):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                assert not (inspect.getdoc(value) or name).startswith(name), name
