"""`help()` describes all that is public, and the reference says the same."""

import dataclasses
import inspect
import pydoc
import re
import runpy

import pytest

import rlphase
from tests.kit import ROOT


def test_the_reference_says_what_help_says():
    expected = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["page"]()
    assert (ROOT / "docs" / "reference.md").read_text(encoding="utf-8") == expected, (
        "Run: python docs/make_reference.py"
    )


@pytest.mark.parametrize("name", [name for name in rlphase.__all__ if name.endswith("Config")])
def test_help_describes_each_setting(name):
    config = getattr(rlphase, name)
    described = re.findall(r"^ \| {6}(\w+): \S", pydoc.plain(pydoc.render_doc(config)), re.MULTILINE)
    assert sorted(described) == sorted(field.name for field in dataclasses.fields(config))


def test_help_describes_each_public_name_and_method():
    modules = [rlphase, *(each for name in rlphase.__all__ if inspect.ismodule(each := getattr(rlphase, name)))]
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    for name, kind in list(public.items()):
        for base in kind.__mro__ if inspect.isclass(kind) else ():
            if base.__module__.startswith("rlphase"):
                members = [
                    key for key, value in vars(base).items() if inspect.isfunction(value) or type(value) is property
                ]
                public |= {f"{name}.{key}": getattr(kind, key) for key in members if not key.startswith("_")}
    aliases = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["TYPES"]  # They can have no docstring.
    assert [name for name, value in public.items() if not inspect.getdoc(value) and name not in aliases] == []
