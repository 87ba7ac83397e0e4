"""The Python samples in the README and the manual run, and every public name is documented."""

import inspect
import pathlib
import re

import pytest

import unipool
import unipool.core as mx
from support import python
from unipool import nn, optimizers, pool, utils

ROOT = pathlib.Path(__file__).parent.parent
SAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_sample_runs_to_its_end(code, tmp_path):
    assert python(f"import os; os.chdir({str(tmp_path)!r})\n{code}print('the end')").endswith("the end")


def public_things(module):
    for name, value in vars(module).items():
        is_ours = (getattr(value, "__module__", None) or "unipool").startswith("unipool")
        if name[0] != "_" and is_ours and (inspect.isroutine(value) or inspect.isclass(value)):
            yield f"{module.__name__}.{name}", value
            members = vars(value).items() if inspect.isclass(value) else []
            for member, _ in members:
                part = getattr(value, member)
                if member[0] != "_" and (inspect.isroutine(part) or inspect.isdatadescriptor(part)):
                    yield f"{module.__name__}.{name}.{member}", part


def test_help_explains_every_public_name():
    parts = "cuda distributed fast fft linalg metal random".split()
    modules = [
        unipool,
        mx,
        nn,
        nn.init,
        nn.losses,
        optimizers,
        pool,
        utils,
        *(getattr(mx, part) for part in parts),
    ]
    things = dict(thing for module in modules for thing in public_things(module))
    assert len(things) > 600
    assert [name for name, value in things.items() if not inspect.getdoc(value)] == []


def test_the_names_in_the_manual_exist():
    text = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    for name in set(re.findall(r"`((?:mx|unipool|nn|pool)\.[a-z][\w.]*\w)[`(]", text)):
        eval(name, {"mx": mx, "unipool": unipool, "nn": nn, "pool": pool})
