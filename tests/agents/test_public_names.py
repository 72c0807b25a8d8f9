"""The built-in agents use nothing that a user's could not. import-linter checks their modules, and this the names."""

import ast
import importlib

import pytest

import rlphase
from tests.kit import ROOT, Wander

FILES = sorted((ROOT / "rlphase" / "agents").glob("*.py"))


class Bare(rlphase.Agent):
    def __init__(self):
        super().__init__(Wander().observation_space, Wander().action_space)
        self.policy = rlphase.parts.EpsilonGreedy(self.add_network("q"), 0.1)


def test_agents_import_only_exported_names():
    private = []
    for node in (node for file in FILES for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rlphase") and ".agents." not in node.module:
            exported = getattr(importlib.import_module(node.module), "__all__", ())
            private += [f"{node.module}.{each.name}" for each in node.names if each.name not in exported]
    assert private == []


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_agents_inherit_no_private_name(file):
    inherited = {name for name in dir(Bare()) if name.startswith("_") and not name.endswith("__")} | {"registry"}
    nodes = list(ast.walk(ast.parse(file.read_text())))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    assert (used | defined) & inherited == set()
