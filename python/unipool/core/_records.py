"""An exported function as the dicts that `export_function` gives to a callback."""

import json
import math
import struct
from collections.abc import Iterator
from typing import Any

from unipool import _unipool as core

# A name, a shape and a dtype.
_Value = tuple[str, tuple[int, ...], core.Dtype]

_PREAMBLE = struct.Struct("<8sIQI")
_DTYPES = {
    "Bool": core.bool_,
    "BF16": core.bfloat16,
    "C64": core.complex64,
    **{f"F{bits}": getattr(core, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(core, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(core, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_SAME_IN_MLX = """Abs Negative Sign Floor Ceil Round Exp Expm1 Log1p Sin Cos Tan Sinh Cosh Tanh Erf ErfInv
    Sigmoid Add Subtract Multiply Divide Remainder Power Maximum Minimum LogAddExp NotEqual Less LessEqual"""
# MLX's name and arguments for elementwise operations.
_ELEMENTWISE: dict[str, tuple[str, list[Any]]] = {
    **{name: (name, []) for name in _SAME_IN_MLX.split()},
    **{f"A{name.lower()}": (f"Arc{name}", []) for name in "Sin Cos Tan Sinh Cosh Tanh Tan2".split()},
    "Sqrt": ("Sqrt", [False]),
    "Rsqrt": ("Sqrt", [True]),
    "Log2": ("Log", [0]),
    "Log10": ("Log", [1]),
    "Log": ("Log", [2]),
    "Equal": ("Equal", [False]),
}


def _primitive(operation: Any, shape: tuple[int, ...]) -> tuple[str, list[Any]]:
    """MLX's name and arguments for an operation whose result has `shape`, where it has an equal one."""
    match operation:
        case {"Unary": name} | {"Binary": name} if name in _ELEMENTWISE:
            return _ELEMENTWISE[name][0], list(_ELEMENTWISE[name][1])
        case "Select":
            return "Select", []
        case {"Cast": dtype}:
            return "AsType", [_DTYPES[dtype]]
        case {"Concatenate": axis}:
            return "Concatenate", [axis]
        case {"Routine": {"Matmul": _}}:
            return "Matmul", []
        case {"View": {"Broadcast": _}}:
            return "Broadcast", [shape]
        case {"View": {"Transpose": axes}}:
            return "Transpose", [axes]
        case {"View": {"Reshape": _} | {"Flatten": _} | {"Squeeze": _} | {"ExpandDims": _}}:
            return "Reshape", [shape]
        case {"View": inner} | {"Routine": inner} | {"Unary": inner} | {"Binary": inner}:
            operation = inner
    if isinstance(operation, str):
        return f"unipool.{operation}", []
    ((name, settings),) = operation.items()
    return f"unipool.{name}", [settings]


def _array(elements: bytes, dtype: core.Dtype) -> core.array:
    return core.array(elements).view(dtype)


def records(exported: bytes) -> Iterator[dict[str, Any]]:
    """Describes the one trace in the bytes of an exported function."""
    offset = _PREAMBLE.size + _PREAMBLE.unpack_from(exported)[2]
    header = json.loads(exported[_PREAMBLE.size : offset])
    (trace,) = header["traces"]
    stored = []
    for spec, _ in header["constants"]:
        dtype = _DTYPES[spec["dtype"]]
        start, offset = offset, offset + math.prod(spec["shape"]) * dtype.size
        stored.append(_array(exported[start:offset], dtype).reshape(spec["shape"]))

    values: list[_Value] = []
    constants, primitives = [], []

    def add_value(shape: Any, dtype: core.Dtype) -> _Value:
        values.append((f"v{len(values)}", tuple(shape), dtype))
        return values[-1]

    def add_constant(array: core.array) -> None:
        constants.append((add_value(array.shape, array.dtype)[0], array))

    inputs = [add_value(spec["shape"], _DTYPES[spec["dtype"]]) for spec in trace["inputs"]]
    for number in trace["constants"]:
        add_constant(stored[number])
    for operation, numbers in trace["operations"]:
        match operation:
            case {"Fill": [{"dtype": name, "bits": bits}, shape]}:
                element = _array(bits.to_bytes(_DTYPES[name].size, "little"), _DTYPES[name])
                add_constant(core.broadcast_to(element[0], shape))
            case {"Control": _}:
                raise ValueError("[export_function] A callback has no records for loops and branches")
            case {"Iota": [length, name]}:
                add_constant(core.arange(length, dtype=_DTYPES[name]))
            case _:
                operands = [values[number] for number in numbers]
                specs = core._infer(json.dumps(operation), [operand[1:] for operand in operands])
                results = [add_value(*spec) for spec in specs]
                name, arguments = _primitive(operation, results[0][1])
                primitives.append(
                    {"name": name, "arguments": arguments, "inputs": operands, "outputs": results}
                )

    named = inputs[len(inputs) - len(trace["keywords"]) :]
    yield {"type": "inputs", "inputs": inputs}
    yield {
        "type": "keyword_inputs",
        "keywords": [(key, value[0]) for key, value in zip(trace["keywords"], named)],
    }
    yield {"type": "outputs", "outputs": [values[number] for number in trace["outputs"]]}
    yield {"type": "constants", "constants": constants}
    yield from ({"type": "primitive", **primitive} for primitive in primitives)
