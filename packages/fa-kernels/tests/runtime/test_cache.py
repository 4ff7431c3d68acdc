import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fa_kernels.compiler.cache import cached
from fa_kernels.compiler.compile import compile_kernel
from fa_kernels.compiler.source import KernelSource

FILES = {"a.bin": b"first file", "b.log": b"second file"}
SOURCE = KernelSource("store", 'extern "C" __global__ void store(int* p) { *p = 7; }', 32, 0)
PRELUDE = f"""
import os, pathlib, signal, sys
from fa_kernels.compiler import nvrtc
from fa_kernels.compiler.compile import compile_kernel
from fa_kernels.compiler.source import KernelSource
source = KernelSource("store", {SOURCE.text!r}, 32, 0)
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def never():
    pytest.fail("built although the cache has it")


@contextlib.contextmanager
def unprivileged():
    """File modes do not stop root."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_builds_once_under_the_chosen_folder(root):
    entry = cached("name", ["x"], lambda: FILES)
    assert entry.is_relative_to(root)
    assert contents(entry) == FILES
    assert cached("name", ["x"], never) == entry


def test_inputs_do_not_run_together():
    cached("name", ["ab", "c"], lambda: FILES)
    assert contents(cached("name", ["a", "bc"], lambda: {"new": b""})) == {"new": b""}


def test_name_longer_than_a_file_name(root):
    assert cached("n" * 400, [], lambda: FILES).is_relative_to(root)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:4]),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        Path.unlink,
    ],
    ids=["truncated", "zeroed", "deleted"],
)
@pytest.mark.parametrize("name", FILES)
def test_damaged_entry_is_rebuilt_once(damage, name):
    damage(cached("name", [], lambda: FILES) / name)
    assert contents(cached("name", [], lambda: FILES)) == FILES
    assert contents(cached("name", [], never)) == FILES


def test_read_only_cache_is_read_and_new_entries_still_work(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("FA_CACHE_DIR", folder)
        old = cached("old", [], lambda: FILES)
        os.chmod(folder, 0o555)
        with unprivileged():
            assert cached("old", [], never) == old
            with pytest.warns(UserWarning, match="Permission denied.*FA_CACHE_DIR"):
                new = cached("new", [], lambda: FILES)
            assert contents(new) == FILES
            assert cached("new", [], never) == new


def test_many_processes_compile_one_kernel_at_once(monkeypatch, tmp_path):
    script = f"""{PRELUDE}
print(flush=True)
sys.stdin.read()
sys.stdout.buffer.write(compile_kernel(source, "sm_80").cubin)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-W", "error::UserWarning", "-c", script]
        workers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(6)]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:  # all are ready: start them together
            worker.stdin.close()
        cubins = {worker.stdout.read() for worker in workers}
    cubins.add(compile_kernel(SOURCE, "sm_80").cubin)
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path / "undisturbed"))
    assert cubins == {compile_kernel(SOURCE, "sm_80").cubin}


@pytest.mark.parametrize(
    "step", ["nvrtc.compile_text", "pathlib.Path.write_bytes", "pathlib.Path.rename"]
)
def test_killed_compile(step):
    script = f"""{PRELUDE}
{step} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
compile_kernel(source, "sm_80")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    kernel = compile_kernel(SOURCE, "sm_80")
    assert kernel.cubin.startswith(b"\x7fELF")
    assert "Compiling entry function 'store'" in kernel.log
