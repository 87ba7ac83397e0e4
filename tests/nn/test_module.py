"""`nn.Module`: its tree of parameters, freezing, weights on disk, and training."""

import copy
import pickle

import pytest

import unipool.core as mx
import unipool.nn as nn
import unipool.optimizers as optim
from support import same
from unipool.utils import tree_flatten


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = [nn.Linear(2, 2), "label", {"norm": nn.BatchNorm(2), "gain": mx.ones(1)}]
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(2, 1, bias=False))
        self._cache = mx.zeros(1)
        self.pair = (mx.ones(1), 2)
        self.size = 2


def paths(tree):
    return {path for path, _ in tree_flatten(tree, is_leaf=nn.Module.is_module)}


TRAINED = {"blocks.0.weight", "blocks.0.bias", "blocks.2.norm.weight", "blocks.2.norm.bias"}
TRAINED |= {"blocks.2.gain", "head.layers.1.weight"}


def test_trees():
    model = Model()
    assert paths(model.trainable_parameters()) == TRAINED
    assert paths(model.parameters()) - TRAINED == {"blocks.2.norm.running_mean", "blocks.2.norm.running_var"}
    assert paths(model.children()) == {"blocks.0", "blocks.2.norm", "head"}
    assert paths(model.leaf_modules()) == {"blocks.0", "blocks.2.norm", "head.layers.0", "head.layers.1"}
    assert [path for path, _ in model.named_modules()][:3] == ["", "head", "head.layers.1"]


def test_attributes_move_between_the_dict_and_the_object():
    model = Model()
    model.size = mx.array(3)
    assert model.size.item() == 3 and "size" in model
    model.size = None
    assert model.size is None and "size" not in model
    del model.head
    assert not hasattr(model, "head")


def test_reading_an_entry_changes_no_other_read():
    class Layer(nn.Module):
        pass

    layer, other = Layer(), Layer()
    names = dir(layer)
    layer.gain = 2 * [mx.ones(1)]
    assert layer.gain is layer.gain is layer["gain"]
    assert not hasattr(other, "gain") and dir(layer) == names
    assert all(hasattr(Layer, name) for name in vars(Layer))
    layer["gain"] = ()
    assert layer.gain == ()
    layer.gain = 3
    assert layer.gain == 3 and "gain" in dir(layer)
    del layer.gain
    with pytest.raises(AttributeError, match="'Layer' object has no attribute 'gain'"):
        _ = layer.gain


def test_a_class_comes_before_the_entries_however_often_they_were_read():
    class Mixin:
        weight = "mixin"

    class Mixed(nn.Linear, Mixin):
        pass

    class Wrapping(nn.Linear):
        def __getattr__(self, name):
            return [super().__getattr__(name)]

    class Keyed(nn.Linear):
        def __getitem__(self, name):
            return name

    class Failing(nn.Linear):
        ready = False
        weight = property(lambda self: "property" if self.ready else self.missing)

    plain, failing = nn.Linear(1, 1), Failing(1, 1)
    for _ in range(2):
        assert plain.weight is plain["weight"] and failing.weight is failing["weight"]
        assert Mixed.weight == Mixed(1, 1).weight == "mixin"
        assert isinstance(Wrapping(1, 1).weight, list) and Keyed(1, 1).weight == "weight"
    failing.ready = True
    assert failing.weight == "property"


def test_freezing():
    model = Model()
    assert not paths(model.freeze().trainable_parameters())
    assert paths(model.unfreeze(keys="bias").trainable_parameters()) == {
        "blocks.0.bias",
        "blocks.2.norm.bias",
    }
    assert paths(model.unfreeze().trainable_parameters()) == TRAINED
    assert paths(model.freeze(recurse=False).trainable_parameters()) == TRAINED - {"blocks.2.gain"}
    with pytest.raises(KeyError, match="absent"):
        model.freeze(keys="absent", strict=True)


@pytest.mark.parametrize(
    "tree", [{"absent": 1}, {"blocks": [{"bias": 3}]}, {"blocks": [{}] * 4}, {"head": mx.ones(1)}, 3]
)
def test_strict_update(tree):
    model = Model()
    with pytest.raises(ValueError, match="update"):
        model.update(tree)
    assert paths(model.update(tree, strict=False).trainable_parameters()) == TRAINED


def test_update_modules_apply_and_modes():
    model = Model().update_modules({"head": {"layers": [nn.Tanh()]}}).eval()
    assert isinstance(model.head.layers[0], nn.Tanh) and not any(m.training for m in model.modules())
    model.count = mx.array(1)
    model.set_dtype(mx.float16)
    assert (model.blocks[0].weight.dtype, model.count.dtype) == (mx.float16, mx.int32)


@pytest.mark.parametrize("name", ["w.npz", "w.safetensors"])
def test_weights_round_trip(tmp_path, name):
    saved = Model()
    saved.save_weights(tmp_path / name)
    same(Model().load_weights(tmp_path / name).blocks[0].weight, saved.blocks[0].weight)


def test_mismatched_weights_are_named():
    with pytest.raises(
        ValueError, match=r"(?s)not in model: \nextra.*Missing 1 .*bias.*shape \(1,\) for .*weight"
    ):
        nn.Linear(2, 2).load_weights([("weight", mx.ones(1)), ("extra", mx.ones(1))])


def test_dicts_with_numerals_for_keys_load():
    model = nn.Module()
    model.experts = {"0": mx.zeros(1), "2": mx.zeros(1)}
    model.load_weights([("experts.0", mx.ones(1)), ("experts.2", mx.ones(1))])
    same(model.experts["2"], [1])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies(clone):
    model = Model()
    twin = clone(model)
    same(twin.blocks[0].weight, model.blocks[0].weight)
    assert twin.size == 2 and paths(twin.trainable_parameters()) == TRAINED


@pytest.mark.parametrize("compiled", [False, True])
def test_training_lowers_the_loss(device, compiled):
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Dropout(0.01), nn.Linear(16, 2))
    optimizer = optim.Adam(0.05)
    x, y = mx.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), mx.array([0, 1, 1, 0])

    def step():
        loss, gradients = nn.value_and_grad(model, lambda: nn.losses.cross_entropy(model(x), y).mean())()
        optimizer.update(model, gradients)
        return loss

    state = [model.state, optimizer.state, mx.random.state]
    step = mx.compile(step, state, state) if compiled else step
    losses = [step().item() for _ in range(40)]
    assert losses[-1] < losses[0] / 10 and optimizer.step.item() == 40


def test_a_reference_back_to_a_parent_is_passed_over():
    model = nn.Sequential(nn.Linear(2, 2))
    model.layers[0]._parent = model
    assert len(model.eval().freeze().modules()) == 2 and not model.layers[0].training


def test_a_huge_index_in_a_name_takes_no_memory():
    model = nn.Sequential(nn.Linear(1, 1))
    model.load_weights([("layers.99999999999.weight", mx.ones((1, 1)))], strict=False)
    assert len(model.layers) == 1


def test_keys_that_a_path_cannot_give_back_are_loaded():
    model = nn.Module()
    model.table = {"a.b": mx.zeros(1), 3: mx.zeros(1), "07": mx.zeros(1)}
    model.load_weights([(path, mx.ones(1)) for path in paths(model.parameters())])
    same(mx.concatenate(list(model.table.values())), [1, 1, 1])


def test_an_update_that_is_refused_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2))
    layer, weight = model.layers[0], model.layers[0].weight
    with pytest.raises(ValueError):
        model.update({"layers": [{"weight": mx.zeros((2, 2)), "typo": mx.zeros(2)}]})
    with pytest.raises(ValueError):
        model.update_modules({"layers": [nn.ReLU(), nn.ReLU()]})
    assert model.layers[0] is layer and layer.weight is weight
