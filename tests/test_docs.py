import re
from pathlib import Path

import pytest

from gauntlet.policies import LATEST

ROOT = Path(__file__).parents[1]


def test_the_library_examples_run(capsys):
    page = (ROOT / "docs/sparseloco.md").read_text("utf-8")
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    assert re.fullmatch(r"(\d+ bytes; [0-9a-f]{64}\n){2}", capsys.readouterr().out)


@pytest.mark.parametrize("name", sorted(type(LATEST["hardened"]).model_fields.keys() - {"name", "version"}))
def test_every_parameter_of_the_default_policy_is_documented(name):
    assert f"`{name}`" in (ROOT / "docs/incentives.md").read_text("utf-8")
