"""The Python samples in the README and the manual run."""

import pathlib
import re

import pytest

from support import python

ROOT = pathlib.Path(__file__).parent.parent
SAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_sample_runs_to_its_end(code, tmp_path):
    assert python(f"import os; os.chdir({str(tmp_path)!r})\n{code}print('the end')").endswith("the end")
