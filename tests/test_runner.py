"""`python -m unipool`, which runs programs written for MLX."""

import os
import subprocess
import sys

import pytest

WHOSE = "import mlx.utils; print(mlx.utils.__name__)"


def run(*arguments, folder=None):
    path = [str(folder or ""), os.environ.get("PYTHONPATH", "")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=60)


def output(*arguments, folder=None):
    done = run("-m", "unipool", *arguments, folder=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_script_module_and_code(tmp_path):
    code = f"{WHOSE}; import sys; print(__name__, sys.argv[1:])"
    (tmp_path / "program.py").write_text(code)
    for form in ([tmp_path / "program.py"], ["-m", "program"], ["-c", code]):
        assert output(*form, "-h", "a b", folder=tmp_path) == "unipool.utils\n__main__ ['-h', 'a b']"


def test_modules_are_the_same_objects():
    code = """if True:
        import importlib, importlib.util
        assert importlib.util.find_spec("mlx")
        for name in "core", "core.random", "nn", "nn.layers.base", "optimizers.schedulers", "utils":
            assert importlib.util.find_spec("mlx." + name)
            module = importlib.import_module("mlx." + name)
            assert module is importlib.import_module("unipool." + name), name
            assert module.__spec__.name == "unipool." + name
        import mlx.core as mx
        print(type(mx.ones(1)))
    """
    assert output("-c", code) == "<class 'mlx.core.array'>"


def test_children(tmp_path):
    (tmp_path / "parent.py").write_text(f"""if True:
        import multiprocessing, subprocess, sys
        def child():
            {WHOSE}
        if __name__ == "__main__":
            subprocess.run([sys.executable, "-c", {WHOSE!r}], cwd="/")
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
    """)
    assert output(tmp_path / "parent.py").split() == ["unipool.utils"] * 2


def test_sitecustomize_and_the_rest_of_the_namespace_survive(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = 1")
    (tmp_path / "mlx" / "data").mkdir(parents=True)
    (tmp_path / "mlx" / "data" / "__init__.py").write_text("answer = 42")
    code = f"{WHOSE}; import sys, mlx.data; print(sys.customized, mlx.data.answer)"
    assert output("-c", code, folder=tmp_path) == "unipool.utils\n1 42"


def test_installed_mlx_is_untouched(mlx):
    assert run("-c", f"import unipool; {WHOSE}").stdout == "mlx.utils\n"


def test_interpreter_options_and_exit_status():
    assert run("-O", "-m", "unipool", "-c", "assert False; raise SystemExit(7)").returncode == 7


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "usage"),
        (["absent.py"], "absent.py"),
        (["-I", "-c", ""], "-I"),
        (["-W", "error", "-uEc", ""], "-E"),
        (["-m", "mlx.nn.x"], "mlx.nn.x"),
    ],
)
def test_bad_command_lines(arguments, cause):
    done = run("-m", "unipool", *arguments)
    assert done.returncode != 0 and cause in done.stderr
