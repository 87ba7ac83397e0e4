"""`Module`, the tree of parameters that every layer and model is."""

import os
import textwrap
from collections.abc import Callable, Iterable
from typing import Any, Self

import unipool.core as mx
from unipool._unipool import _Entry
from unipool.utils import tree_flatten, tree_map_with_path, tree_unflatten

_Filter = Callable[["Module", str, Any], bool]
_Write = tuple[Any, Any, Any]  # A container, a key of it, and the value to put there.


def _is_floating(dtype: mx.Dtype) -> bool:
    return mx.issubdtype(dtype, mx.floating)


class Module(dict):
    """The base class of layers and models.

    Attributes that are arrays, lists, tuples or dicts (so modules too) are the entries of the dict that
    a module is. Its parameters are the arrays that can be reached through lists, dicts and modules, less
    attributes whose names start with an underscore. A subclass calls `super().__init__()`, sets its
    attributes and defines `__call__`.
    """

    __call__: Callable[..., Any]

    def __init__(self) -> None:
        self._no_grad: set[str] = set()
        self._training = True

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            # Raises the usual error, or the one from the property that failed.
            return object.__getattribute__(self, name)
        _read_directly(type(self), name)
        return self[name]

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name in vars(self) or not _is_entry(type(self), name)]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, (mx.array, dict, list, tuple)):
            self.__dict__.pop(name, None)
            self[name] = value
        else:
            object.__setattr__(self, name, value)
            self.pop(name, None)

    def __delattr__(self, name: str) -> None:
        if name in self:
            del self[name]
        else:
            object.__delattr__(self, name)

    def _extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        children = tree_flatten(self.children(), is_leaf=self.is_module)
        lines = "".join(f"\n({name}): {child!r}" for name, child in children)
        body = textwrap.indent(lines, "  ") + "\n" if lines else ""
        return f"{type(self).__name__}({self._extra_repr()}{body})"

    @property
    def training(self) -> bool:
        """Whether the module is in training mode."""
        return self._training

    @property
    def state(self) -> Self:
        """Everything the module holds, by reference: what `compile` should capture."""
        return self

    @staticmethod
    def is_module(value: Any) -> bool:
        """Whether `value` is a module."""
        return isinstance(value, Module)

    @staticmethod
    def valid_child_filter(module: "Module", key: str, value: Any) -> bool:
        """The filter for `filter_and_map` that accepts what may hold modules."""
        return isinstance(value, (dict, list))

    @staticmethod
    def valid_parameter_filter(module: "Module", key: str, value: Any) -> bool:
        """The filter for `filter_and_map` that accepts what may hold parameters."""
        return isinstance(value, (dict, list, mx.array)) and not key.startswith("_")

    @staticmethod
    def trainable_parameter_filter(module: "Module", key: str, value: Any) -> bool:
        """The filter for `filter_and_map` that accepts what may hold parameters that are not frozen."""
        return Module.valid_parameter_filter(module, key, value) and key not in module._no_grad

    def filter_and_map(
        self,
        filter_fn: _Filter,
        map_fn: Callable[[Any], Any] | None = None,
        is_leaf_fn: _Filter | None = None,
    ) -> dict[str, Any]:
        """Returns the contents that `filter_fn(module, key, value)` accepts, as dicts and lists.

        `key` is the path from the nearest module. Leaves pass through `map_fn`; they are what
        `is_leaf_fn` says, by default anything but a dict or a list. Inside a list or a plain dict, `{}`
        holds the place of what was left out.
        """
        return {
            key: _select(self, key, value, filter_fn, map_fn, is_leaf_fn)
            for key, value in self.items()
            if filter_fn(self, key, value)
        }

    def parameters(self) -> dict[str, Any]:
        """Returns the tree of all parameters."""
        return self.filter_and_map(self.valid_parameter_filter)

    def trainable_parameters(self) -> dict[str, Any]:
        """Returns the tree of the parameters that are not frozen."""
        return self.filter_and_map(self.trainable_parameter_filter)

    def children(self) -> dict[str, Any]:
        """Returns the tree of the modules directly inside this one."""
        return self.filter_and_map(self.valid_child_filter, is_leaf_fn=lambda m, k, v: isinstance(v, Module))

    def leaf_modules(self) -> dict[str, Any]:
        """Returns the tree of the modules inside this one that hold no modules themselves."""

        def is_leaf(module: Module, key: str, value: Any) -> bool:
            return isinstance(value, Module) and not tree_flatten(value.children(), is_leaf=self.is_module)

        return self.filter_and_map(self.valid_child_filter, is_leaf_fn=is_leaf)

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """Returns this module and all inside it, each with its path."""
        found: list[tuple[str, Module]] = []
        self.apply_to_modules(lambda path, module: found.append((path, module)))
        return found

    def modules(self) -> list["Module"]:
        """Returns this module and all inside it."""
        return [module for _, module in self.named_modules()]

    def apply_to_modules(self, apply_fn: Callable[[str, "Module"], Any]) -> Self:
        """Calls `apply_fn(path, module)` on this module and all inside it, parents first."""
        pending: list[tuple[str, Module, tuple[int, ...]]] = [("", self, ())]
        while pending:
            path, module, ancestors = pending.pop()
            if id(module) in ancestors:
                continue  # A reference back to a module that holds this one.
            apply_fn(path, module)
            children = tree_flatten(module.children(), path and f".{path}", self.is_module)
            pending += [(below, child, (*ancestors, id(module))) for below, child in children]
        return self

    def update(self, parameters: Any, strict: bool = True) -> Self:  # type: ignore[override]
        """Replaces the parameters that the tree `parameters` names.

        With `strict`, an entry that is not an array in the place of a parameter is an error, and
        nothing is changed.
        """
        _replace(self, parameters, mx.array, strict)
        return self

    def update_modules(self, modules: Any, strict: bool = True) -> Self:
        """Replaces the modules that the tree `modules` names; otherwise like `update`."""
        _replace(self, modules, Module, strict)
        return self

    def apply(self, map_fn: Callable[[mx.array], mx.array], filter_fn: _Filter | None = None) -> Self:
        """Replaces each parameter, or each that `filter_fn` accepts, with `map_fn` of it."""
        return self.update(self.filter_and_map(filter_fn or Module.valid_parameter_filter, map_fn))

    def set_dtype(self, dtype: mx.Dtype, predicate: Callable[[mx.Dtype], bool] | None = _is_floating) -> None:
        """Casts the parameters whose dtype `predicate` accepts: by default the real floating ones."""
        self.apply(lambda x: x.astype(dtype) if predicate is None or predicate(x.dtype) else x)

    def load_weights(
        self, file_or_weights: str | os.PathLike[str] | Iterable[tuple[str, mx.array]], strict: bool = True
    ) -> Self:
        """Sets parameters from a `.npz` or `.safetensors` file, or from `(path, array)` pairs.

        With `strict`, names and shapes must be exactly the module's, or nothing is changed.
        """
        is_file = isinstance(file_or_weights, (str, os.PathLike))
        source: Any = mx.load(file_or_weights) if is_file else file_or_weights
        weights = dict(source)
        parameters = self.parameters()
        expected = dict(tree_flatten(parameters))
        if strict:
            _check_weights(weights, expected)
        # A path cannot always be taken apart again: a dict's key may be a number, or have a dot in it.
        known = tree_map_with_path(lambda path, _: weights.get(path, {}), parameters)
        others = {path: weight for path, weight in weights.items() if path not in expected}
        self.update(known, strict=False)
        return self.update(tree_unflatten(others), strict=False) if others else self

    def save_weights(self, file: str | os.PathLike[str]) -> None:
        """Writes the parameters to a `.npz` or `.safetensors` file."""
        path, weights = os.fspath(file), dict(tree_flatten(self.parameters()))
        if path.endswith(".npz"):
            mx.savez(path, **weights)
        elif path.endswith(".safetensors"):
            mx.save_safetensors(path, weights)
        else:
            raise ValueError(f"[save_weights] {path} must end in .npz or .safetensors")

    def _own_keys(self) -> list[str]:
        own = self.filter_and_map(lambda m, k, v: not self.is_module(v) and m.valid_parameter_filter(m, k, v))
        return [key for key, _ in tree_flatten(own)]

    def _targets(self, recurse: bool, keys: Any, strict: bool) -> tuple[list["Module"], list[str] | None]:
        modules = self.modules() if recurse else [self]
        if keys is None:
            return modules, None
        names = [keys] if isinstance(keys, str) else list(keys)
        if strict:
            for name in names:
                if not any(name in module or name in module._own_keys() for module in modules):
                    raise KeyError(f"the module has no member {name!r}")
        return modules, names

    def freeze(
        self, *, recurse: bool = True, keys: str | list[str] | None = None, strict: bool = False
    ) -> Self:
        """Leaves parameters out of `trainable_parameters`: all, or those named in `keys`.

        `recurse` includes the modules inside. With `strict`, a key that none of them has is an error.
        """
        modules, names = self._targets(recurse, keys, strict)
        for module in modules:
            module._no_grad.update(module._own_keys() if names is None else names)
        return self

    def unfreeze(
        self, *, recurse: bool = True, keys: str | list[str] | None = None, strict: bool = False
    ) -> Self:
        """Undoes `freeze`, with the same arguments."""
        modules, names = self._targets(recurse, keys, strict)
        for module in modules:
            module._no_grad.difference_update(list(module._no_grad) if names is None else names)
            module._no_grad.update(module._never_trained())
        return self

    def _never_trained(self) -> list[str]:
        """The parameters that stay frozen, such as running statistics."""
        return []

    def _set_training_mode(self, mode: bool) -> None:
        self._training = mode

    def train(self, mode: bool = True) -> Self:
        """Puts this module and all inside it in training mode, or out of it."""
        return self.apply_to_modules(lambda _, module: module._set_training_mode(mode))

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)


def _declarations(cls: type, name: str) -> list[Any]:
    return [vars(base)[name] for base in cls.__mro__ if name in vars(base)]


def _is_entry(cls: type, name: str) -> bool:
    declared = _declarations(cls, name)
    return bool(declared) and all(isinstance(each, _Entry) for each in declared)


def _read_directly(cls: type[Module], name: str) -> None:
    """Spares later reads of an entry the way through `__getattr__`, unless the class has a say in them."""
    is_plain = cls.__getattr__ is _PLAIN_GETATTR and cls.__getitem__ is dict.__getitem__
    if (
        is_plain
        and not name.startswith("__")
        and all(isinstance(d, _Entry) for d in _declarations(cls, name))
    ):
        type.__setattr__(cls, name, _Entry(cls, name))


_PLAIN_GETATTR = Module.__getattr__


def _select(
    module: Module, path: str, node: Any, keep: _Filter, convert: Any, is_leaf: _Filter | None
) -> Any:
    if is_leaf(module, path, node) if is_leaf else not isinstance(node, (dict, list)):
        return node if convert is None else convert(node)
    if isinstance(node, Module):
        return node.filter_and_map(keep, convert, is_leaf)
    if not isinstance(node, (dict, list)):
        raise ValueError(
            f"[filter_and_map] {path} is a {type(node).__name__}: neither a leaf nor a container"
        )

    def child(key: Any, value: Any) -> Any:
        below = f"{path}.{key}"
        return _select(module, below, value, keep, convert, is_leaf) if keep(module, below, value) else {}

    if isinstance(node, dict):
        return {key: child(key, value) for key, value in node.items()}
    return [child(index, value) for index, value in enumerate(node)]


def _replace(target: Any, source: Any, leaf: type, strict: bool) -> None:
    """Puts the leaves of `source` in the same places of `target`: all of them, or at an error none."""
    writes: list[_Write] = []
    _find_writes(target, source, leaf, strict, "", writes)
    for container, place, new in writes:
        container[place] = new


def _find_writes(target: Any, source: Any, leaf: type, strict: bool, path: str, writes: list[_Write]) -> None:
    kind = "parameter" if leaf is mx.array else "module"
    if not isinstance(source, (dict, list)):
        if strict:
            raise ValueError(f"[update] a {type(source).__name__} does not fit at {path[1:] or 'the root'!r}")
        return
    for key, new in source.items() if isinstance(source, dict) else enumerate(source):
        place: Any = key
        if isinstance(target, dict):
            # Paths do not tell a dict whose keys are numerals from a list.
            if isinstance(source, list) and key not in target:
                place = str(key)
            exists = place in target
        else:
            exists = isinstance(target, list) and isinstance(source, list) and key < len(target)
        if not exists:
            if strict:
                name = f"{path}.{key}"[1:]
                raise ValueError(f'[update] Module does not have {kind} named "{name}"')
        elif isinstance(target[place], leaf) and isinstance(new, leaf):
            writes.append((target, place, new))
        elif isinstance(new, leaf) or (leaf is mx.array and isinstance(target[place], leaf) and new != {}):
            if strict:
                was, given = type(target[place]).__name__, type(new).__name__
                raise ValueError(f"[update] a {given} cannot replace the {was} at {f'{path}.{key}'[1:]!r}")
        else:
            _find_writes(target[place], new, leaf, strict, f"{path}.{key}", writes)


def _check_weights(given: dict[str, Any], expected: dict[str, mx.array]) -> None:
    """Packages match on these words, and take the names out of the lists."""
    faults = []
    extra, missing = given.keys() - expected.keys(), expected.keys() - given.keys()
    for heading, names in (
        ("Received {} parameters not in model", extra),
        ("Missing {} parameters", missing),
    ):
        if names:
            faults.append(heading.format(len(names)) + ": \n" + ",\n".join(sorted(map(str, names))) + ".")
    for name, current in expected.items():
        new = given.get(name, current)
        if not isinstance(new, mx.array):
            faults.append(f"Expected mx.array but received {type(new).__name__} for parameter {name}")
        elif new.shape != current.shape:
            faults.append(
                f"Expected shape {current.shape} but received shape {new.shape} for parameter {name}"
            )
    if faults:
        raise ValueError("\n".join(faults))
