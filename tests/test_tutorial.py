"""The tutorial runs in full, and prints what it says that it does."""

import re

import pytest

from tests.kit import ROOT


def test_the_tutorial_learns_to_heat_the_room(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "__main__"})
    *_, evaluation, cold, warm, exported = capsys.readouterr().out.splitlines()
    assert float(evaluation.split()[-1]) > 80
    assert (cold, warm, exported) == ("17.0 on", "23.0 off", "[1 0]")
    assert (tmp_path / "heater.png").exists()
