"""Exported functions, graphs for Graphviz, plans and profiles, as Python calls them."""

import io
import json

import pytest

import unipool
import unipool.core as mx
from support import same


def test_exported_function_takes_every_calling_form(device, tmp_path):
    weight, x, path = mx.array([1.0, 2.0]), mx.ones(2), tmp_path / "f.fn"
    mx.export_function(path, lambda a, *, k: [a * weight + k, a], x, k=x, metadata="notes")
    function, metadata = mx.import_function(path, return_metadata=True)
    assert metadata == "notes"
    for results in (function(x, k=x), function((x,), {"k": x})):
        assert isinstance(results, tuple) and [r.tolist() for r in results] == [[2, 3], [1, 1]]
    for args, kwargs in [((x,), {}), ((mx.ones(3),), {"k": x}), ((1.0,), {"k": x})]:
        with pytest.raises(ValueError):
            function(*args, **kwargs)


def test_exporter_gathers_traces(tmp_path):
    with mx.exporter(path := tmp_path / "f.fn", lambda *xs: sum(xs), shapeless=True) as trace:
        trace(mx.ones(2))
        trace(mx.ones(2), mx.ones(2))
        with pytest.raises(RuntimeError):
            trace(mx.ones(2))
    with pytest.raises(RuntimeError, match="closed"):
        trace(mx.ones(()))
    with pytest.raises(ValueError, match="must return"):
        mx.export_function(path, lambda x: {"x": x}, mx.ones(1))
    same(mx.import_function(path)(mx.ones(3), mx.ones(3))[0], [2] * 3)


def test_names_stay_text_in_graphs():
    x, text = mx.ones(2), io.StringIO()
    mx.export_to_dot(text, mx.exp(x), **{'a"b': x})
    assert text.getvalue().startswith("digraph") and r"a\"b" in text.getvalue()


def test_explain_evaluates_nothing(device, capsys):
    unipool.pool.reset_stats()
    unipool.explain({"y": mx.exp(mx.ones(8)).sum()})
    assert device.name in capsys.readouterr().out.lower() and unipool.pool.stats()["kernels"] == 0


@pytest.mark.slow
def test_profile(device, tmp_path, capsys):
    with unipool.profile(path := tmp_path / "trace.json"):
        mx.eval(mx.ones((64, 64)) @ mx.ones((64, 64)))
    assert "matmul" in capsys.readouterr().out.lower()
    assert "matmul" in json.dumps(json.loads(path.read_text())).lower()


def test_einsum_path():
    steps, summary = mx.einsum_path("ij,jk,kl", mx.ones((9, 3)), mx.ones((3, 4)), mx.ones((4, 1)))
    assert steps == [(1, 2), (0, 1)] and "operations" in summary


def test_a_callback_gets_the_records_that_mlx_gives(mlx):
    def described(core):
        weight, records = core.array([[1.0, 2.0], [3.0, 4.0]]), []
        function = lambda x, y: core.log(core.abs(x @ weight - y)).T.astype(core.int32)
        core.export_function(records.append, function, core.ones((3, 2)), y=core.ones((3, 2)))
        numbers = {}
        plain = lambda name, *rest: (numbers.setdefault(name, len(numbers)), *map(str, rest))
        for record in records:
            for part in sorted(record.keys() & {"inputs", "outputs", "constants"}):
                record[part] = [plain(*value) for value in record[part]]
            record["keywords"] = [(key, numbers[name]) for key, name in record.get("keywords", [])]
            record["arguments"] = str(record.get("arguments"))
        return records

    assert described(mx) == described(mlx.core)


def test_a_callback_gets_other_operations_under_names_of_our_own():
    records = []
    mx.export_function(records.append, lambda x: mx.sort(x * 2.5).sum(), mx.ones(3))
    assert records[3]["constants"][0][1].item() == 2.5
    assert [record["name"] for record in records[4:]] == ["Multiply", "unipool.Sort", "unipool.Reduce"]
    with pytest.raises(ValueError, match="metadata"):
        mx.export_function(print, mx.abs, mx.ones(1), metadata="notes")
