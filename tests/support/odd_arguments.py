"""Calls public functions with seeded, odd arguments, and prints each call that crashes, hangs or panics.

    odd_arguments.py MODULE [CALLS [SEED]]

Arguments are drawn as source text, mostly by their annotations, so that a finding can be pasted into a test.
Arguments that gave a new kind of outcome are kept and changed one at a time, which gets past the checks.
Each function gets a process of its own, forked before anything is computed.
"""

import ast
import contextlib
import inspect
import math
import mmap
import os
import pathlib
import random
import re
import resource
import signal
import sys
import traceback
import warnings
from inspect import Parameter

import numpy as np

import unipool
import unipool.core as mx
from unipool import nn, optimizers, pool, utils

SCOPE = {
    "mx": mx,
    "nn": nn,
    "np": np,
    "optimizers": optimizers,
    "pool": pool,
    "unipool": unipool,
    "utils": utils,
}
DTYPES = [f"mx.{name}" for name, value in sorted(vars(mx).items()) if isinstance(value, mx.Dtype)]
SHAPES = [(), (0,), (1,), (3,), (4,), (0, 3), (3, 0), (1, 1), (3, 3), (4, 4), (2, 64), (2, 3, 4), (1, 4, 4)]
SHAPES += [(2, 0, 4), (1, 2, 3, 4), (1, 4, 4, 4), (2, 2, 0, 2), (1, 2, 2, 2, 4), (1,) * 64]
# Empty, so that only a loop or a list over an axis can make them costly.
SHAPES += [(2**40, 0), (0, 2**40), (1, 2**31, 0, 2), (1, 1, 2**31, 0)]
INTEGERS = "0 0 1 1 1 2 2 3 4 4 -1 -1 -2 -5 7 32 64 65".split()
INTEGERS += "2**31 -2**31 2**32+1 2**62 2**63-1 -2**63 2**64 10**40".split()
FLOATS = "0.0 -0.0 0.1 0.5 1.0 -1.5 3.0 1e-320 1e38 1e308 mx.inf -mx.inf mx.nan".split()
WORDS = """L U ij xy same valid full left right constant edge reflect mean sum none ortho forward fro nuc
affine mxfp4 nvfp4 linear cubic nearest weight hann ij,jk->ik ii->i ...i,...i i->ii a.npy a.gguf \0 é\ud800
causal"""
OTHERS = """None ... True () [] {} [[],[1]] b'x' 1j object() slice(None) slice(2**70,0,-1) np.zeros((2,2))
np.float16(2) np.array(['a']) range(3) range(2**40)
{'a':mx.ones(2)} [mx.ones(2),None] mx.cpu mx.floating mx.sin"""
FUNCTIONS = [
    "mx.sin",
    "mx.sum",
    "mx.add",
    "lambda *a: a",
    "lambda *a: None",
    "lambda *a: 1 / 0",
    "lambda *a: a[0].item()",
]
TRANSFORMS = [
    "mx.compile(lambda x: {})({})",
    "mx.vmap(lambda x: {})(mx.stack([{}] * 2))",
    "mx.grad(lambda x: first({}).real.astype(mx.float32).sum())({})",
    "(lambda a: mx.jvp(lambda x: first({}), [a], [a]))({})",
]
# Larger results are not computed: that is slow, or fails for want of memory, as it should.
LARGEST = 1 << 20
SECONDS, MEMORY = 2, 6 << 30
# The last is Rust's debug form of a struct.
BUG = re.compile(r"internal error|PanicException|SystemError|\w \{ \w+: ", re.IGNORECASE)


class Drawer(random.Random):
    shape = (3, 3)

    def array(self):
        # Arguments that agree get past the checks, to the kernels.
        if self.random() < 0.5:
            self.shape = self.choice(SHAPES)
        shape, dtype = self.shape, self.choice(DTYPES + ["mx.float32"] * 12 + ["mx.int32"] * 4)
        counting = f"mx.arange({math.prod(shape)}).reshape({shape}).astype({dtype})"
        filled = f"mx.full({shape}, {self.choice(FLOATS)}).astype({dtype})"
        return self.choice([counting, counting, counting + ".T", filled, f"mx.zeros({shape}, {dtype})"])

    def listed(self, item):
        return f"[{', '.join(item() for _ in range(self.choice([0, 1, 1, 2, 2, 3, 4])))}]"

    def value(self, annotation=""):
        integer, real = lambda: self.choice(INTEGERS), lambda: self.choice(FLOATS)
        kinds = {
            r"(?<!\[)\barray|_Value": self.array,
            r"\[(mx\.|core\.)?array": lambda: self.listed(self.array),
            r"(?<!\[)\bint\b|_Value": integer,
            r"\[int|Shape|Size": lambda: self.listed(integer),
            "float|_Value": real,
            "bool": lambda: self.choice(["True", "False"]),
            "str|Literal|Path|File": lambda: repr(self.choice(["", *WORDS.split()])),
            "Dtype": lambda: self.choice(DTYPES),
            "Callable": lambda: self.choice(FUNCTIONS),
            "Module": lambda: "nn.Linear(4, 4)",
            "Stream|Device": lambda: "mx.default_device()",
            "Index": self.index,
            "anything": lambda: self.choice(OTHERS.split()),
        }
        fitting = [make for pattern, make in kinds.items() if re.search(pattern, annotation)]
        any_kind = [*kinds.values(), *[self.array] * 6, *[integer] * 3]
        return self.choice(fitting if fitting and self.random() < 0.93 else any_kind)()

    def index(self):
        bound = lambda: self.choice([*INTEGERS, *["None"] * 12])
        item = lambda: self.choice([f"slice({bound()}, {bound()}, {bound()})", bound(), "...", self.array()])
        return f"tuple({self.listed(item)})"

    def argument(self, parameter):
        """The text for a parameter, which is empty where it is left out."""
        name, annotation, kind, optional = parameter
        if kind == Parameter.VAR_POSITIONAL:
            return ", ".join(self.value() for _ in range(self.randrange(3)))
        if kind == Parameter.VAR_KEYWORD or optional and self.random() < (0.95 if name == "stream" else 0.6):
            return ""
        by_name = kind == Parameter.KEYWORD_ONLY or optional and kind != Parameter.POSITIONAL_ONLY
        return f"{name}=" * by_name + self.value(annotation)


def stub_annotations():
    """The annotations of the extension module's functions, by their name and that of the parameter."""
    found = {}
    for path in sorted((pathlib.Path(unipool.__file__).parent / "_unipool").glob("*.pyi")):
        for node in ast.walk(ast.parse(path.read_text())):
            for argument in ast.walk(node.args) if isinstance(node, ast.FunctionDef) else []:
                if isinstance(argument, ast.arg) and argument.annotation:
                    found[node.name, argument.arg] = ast.unparse(argument.annotation)
    return found


ANNOTATIONS = stub_annotations()


def parameters_of(function, name):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return [("arguments", "", Parameter.VAR_POSITIONAL, True)]
    annotation = lambda p: (
        ANNOTATIONS.get((name, p.name), "") if p.annotation is p.empty else str(p.annotation)
    )
    return [(p.name, annotation(p), p.kind, p.default is not p.empty) for p in parameters if p.name != "self"]


def form_of(module, name):
    """A call with `{}` for each list of arguments, and the parameters of each list."""
    function, required = getattr(eval(module, SCOPE), name), Parameter.POSITIONAL_ONLY
    call, parameters, array = (
        f"{module}.{name}({{}})",
        parameters_of(function, name),
        ("", "array", required, False),
    )
    if module == "mx.array":
        if name in ("__getitem__", "__setitem__"):
            parameters[0] = ("", "Index", required, False)
        return call, [[array, *parameters]]
    if inspect.isclass(function) and issubclass(function, nn.Module) and function is not nn.Module:
        return call + "({})", [parameters, parameters_of(function.__call__, "")]
    if inspect.isclass(function) and issubclass(function, optimizers.Optimizer):
        return call + ".apply_gradients([{}], [{}])", [parameters, [array], [array]]
    if any("Callable" in annotation for _, annotation, *_ in parameters):
        return f"(lambda made: made({{1}}) if callable(made) else made)({call.format('{0}')})", [
            parameters,
            [array],
        ]
    return call, [parameters]


def written(draw, form, lists):
    write = lambda lists: form.format(*(", ".join(filter(None, texts)) for texts in lists))
    first = next(iter(lists[-1]), "")
    if first.startswith(("mx.arange", "mx.full", "mx.zeros")) and draw.random() < 0.3:
        return draw.choice(TRANSFORMS).format(write([*lists[:-1], ["x", *lists[-1][1:]]]), first)
    return write(lists)


def outcome_of(call):
    """The dtypes and ranks of its results, or its error."""
    arrays = lambda tree: [leaf for _, leaf in utils.tree_flatten(tree) if isinstance(leaf, mx.array)]
    try:
        with contextlib.redirect_stdout(None):
            results = arrays(eval(call, {**SCOPE, "first": lambda tree: arrays(tree)[0]}))[:8]
        for result in results:
            if result.size <= LARGEST:
                repr(result)
        return str([(result.dtype, result.ndim, result.size > 0) for result in results])
    except BaseException as error:
        return f"{type(error).__name__}: {error}"


def explore(draw, form, parameters, calls, running):
    seen, kept = set(), []
    for _ in range(calls):
        if kept and draw.random() < 0.8:
            lists = [list(texts) for texts in draw.choice(kept[-12:] if draw.random() < 0.5 else kept)]
            places = [(side, place) for side, texts in enumerate(lists) for place in range(len(texts))]
            for side, place in draw.choices(places, k=draw.choice([1, 1, 2])) if places else []:
                lists[side][place] = draw.argument(parameters[side][place])
        else:
            lists = [[draw.argument(parameter) for parameter in side] for side in parameters]
        call = written(draw, form, lists)
        running.seek(0)
        running.write(call.encode() + b"\n")
        # Vast work may go on, as long as Ctrl-C could end it. A hang is what no handler reaches.
        signal.signal(signal.SIGPROF, lambda *_: os._exit(0))
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        signal.setitimer(signal.ITIMER_VIRTUAL, 10 * SECONDS)
        signal.alarm(100 * SECONDS)
        outcome = outcome_of(call)
        kind = re.sub(r"\(.*|\d+|, not .*", "", outcome) if outcome[0] != "[" else outcome
        if kind not in seen:
            seen.add(kind)
            kept += [lists] * (0 if kind.startswith(("TypeError", "SyntaxError", "OverflowError")) else 1)
            if BUG.search(outcome):
                print(f"{call}  # {outcome[:200]!r}", flush=True)


def try_function(module, name, calls, seed):
    running = mmap.mmap(-1, 1 << 16)
    if (child := os.fork()) == 0:
        status = 1
        try:
            # A GPU's driver reserves more addresses than any limit.
            if os.environ.get("UNIPOOL_GPU") == "none":
                resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
            explore(Drawer(f"{seed} {module}.{name}"), *form_of(module, name), calls, running)
            status = 0
        finally:
            traceback.print_exc() if status else None
            os._exit(status)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        cause = signal.Signals(-status).name if status < 0 else f"in drawing calls of {name}"
        print(f"{running.readline().decode().strip()}  # {cause}", flush=True)


def main(module, calls=300, seed=0):
    warnings.simplefilter("ignore")
    holder = eval(module, SCOPE)
    is_public = lambda name: (
        name[0] != "_" or module == "mx.array" and name not in vars(object) and name[-1] == "_"
    )
    is_ours = lambda value: (getattr(value, "__module__", None) or "unipool").startswith(
        ("unipool", "builtins")
    )
    names = [
        name
        for name in dir(holder)
        if is_public(name) and callable(value := getattr(holder, name)) and is_ours(value)
    ]
    for name in names:
        try_function(module, name, int(calls), seed)
    print(len(names), "functions", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
