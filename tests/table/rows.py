"""What a row of the table is, and the names that its expressions can use.

An expression sees the functions of the library without a prefix, `D` (the dtype under test), and the
arrays of `INPUTS` and `INDICES`. Its reference is an expression over NumPy, computed in 64 bits.
"""

import ast
import functools
import zlib
from dataclasses import dataclass

import numpy as np
import scipy.special

BOOL = ("bool_",)
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
COMPLEX = ("complex64",)
INTEGERS = SIGNED + UNSIGNED
EXACT = BOOL + INTEGERS
INEXACT = FLOATS + COMPLEX
REAL = EXACT + FLOATS
REAL_NUMBERS = INTEGERS + FLOATS
NUMBERS = INTEGERS + INEXACT
ALL = EXACT + INEXACT
ONCE = ("float32",)


@dataclass(frozen=True)
class Row:
    code: str
    # Empty for the same text as `code`; None where only MLX is the judge.
    reference: str | None = ""
    # Where the reference holds. MLX is asked about every dtype, unless this is ONCE.
    dtypes: tuple = ALL
    # Where the outcome is deliberately not MLX's: see docs/differences.md.
    differs: tuple = ()


def rows(text, dtypes=ALL, differs=()):
    """One row a line: `code`, `code -> reference`, or `code -> mlx`."""
    parsed = []
    for line in lines(text):
        code, _, reference = line.partition(" -> ")
        parsed.append(Row(code, None if reference == "mlx" else reference, dtypes, differs))
    return parsed


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


# Name: shape, and the least and greatest magnitude. Upper-case names have no negative values.
INPUTS = {
    "a": ((3, 4), 0, 5),
    "b": ((3, 4), 0, 5),
    "t": ((3, 4), 0, 5),  # Laid out transposed and reversed.
    "n": ((3, 4), 1, 5),
    "P": ((3, 4), 1, 5),
    "K": ((3, 4), 0, 3),
    "u": ((3, 4), 0, 0.95),
    "v": ((4,), 0, 5),
    "w": ((7,), 0, 5),
    "c": ((3, 1), 1, 5),
    "s": ((), 1, 5),
    "z": ((0, 4), 0, 5),
    "x": ((2, 3, 4), 0, 3),
    "y": ((2, 4, 5), 0, 3),
    "q": ((4, 4), 0, 3),
    "long": ((3, 1500), 0, 2),
    "tiles": ((2, 64, 64), 0, 1),
}
INDICES = {
    "i": np.array([2, 0, -1, 0], np.int32),
    "j": np.array([[1], [3]], np.uint8),
    "k": np.array([[0, 2], [3, 1], [-3, 2]], np.int64),
    "m": np.arange(12).reshape(3, 4) % 3 == 0,
}


@functools.cache
def values(name, dtype):
    """The input as 64-bit NumPy values, all of which `dtype` holds exactly."""
    shape, least, greatest = INPUTS[name]
    generator = np.random.default_rng(zlib.crc32(name.encode()))

    def draw():
        drawn = np.round(generator.uniform(least, greatest, shape) * 32) / 32
        positive = name.isupper() or dtype in BOOL + UNSIGNED
        return drawn if positive else drawn * generator.choice([-1, 1], shape)

    if dtype in EXACT:
        return np.asarray(draw() >= (1 if least else greatest / 2) if dtype in BOOL else draw(), np.int64)
    return np.asarray(draw() + 1j * draw() if dtype in COMPLEX else draw())


def assigned(array, index, value):
    """A copy of `array` after `array[index] = value`."""
    array = array.copy() if isinstance(array, np.ndarray) else array[...].astype(array.dtype)
    array[index] = value
    return array


def scattered(ufunc, array, index, value):
    array = array.copy()
    ufunc.at(array, index, value)
    return array


def put(array, indices, value, axis):
    array = array.copy()
    np.put_along_axis(array, indices, value, axis)
    return array


def exclusive(inclusive, axis, first):
    return assigned(np.roll(inclusive, 1, axis), (slice(None),) * axis + (0,), first)


HELPERS = {"at": np.s_, "assigned": assigned, "np": np, "len": len}
REFERENCE_HELPERS = {"special": scipy.special, "scattered": scattered, "put": put, "exclusive": exclusive}


class _Names(dict):
    def __init__(self, library, dtype):
        super().__init__(HELPERS, **(REFERENCE_HELPERS if library is np else {}))
        self.library, self.dtype = library, dtype

    def __missing__(self, name):
        library = self.library
        if name in INPUTS:
            made = values(name, self.dtype)
            if library is not np:
                dtype = getattr(library, self.dtype)
                made = (
                    library.array(made[::-1].T.copy(), dtype).T[::-1]
                    if name == "t"
                    else library.array(made, dtype)
                )
        elif name in INDICES:
            made = library.array(INDICES[name])
        elif name == "D":
            made = values("a", self.dtype).dtype if library is np else getattr(library, self.dtype)
        elif hasattr(library, name):
            made = getattr(library, name)
        else:
            raise KeyError(name)
        return self.setdefault(name, made)


def expressions(code):
    """The members of a row, each with the names of the arrays that it reads."""
    tree = ast.parse(code, mode="eval").body
    for member in tree.elts if isinstance(tree, ast.Tuple) else [tree]:
        names = {node.id for node in ast.walk(member) if isinstance(node, ast.Name)}
        yield ast.unparse(member), sorted(names & {*INPUTS, *INDICES})


def evaluate(code, library, dtype, given=()):
    """The results of an expression, as a list. The `given` arrays replace those of their names."""
    names = _Names(library, dtype)
    names.update(given)
    with np.errstate(all="ignore"):
        result = eval(code, {}, names)
    return list(result) if isinstance(result, (list, tuple)) else [result]
