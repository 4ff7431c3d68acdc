"""Installs the packages as a user would: outside the checkout, in clean environments.

Nothing is downloaded. An environment borrows third-party packages from the one that runs the
tests, but only those that our packages declare, so a missing declaration still fails.
"""

import json
import os
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.xdist_group("install")

ROOT = Path(__file__).parents[1]
PACKAGES = ("fa-configs", "fa-profile", "fa-kernels", "fa-bench")
BUILDERS = ("setuptools", "scikit-build-core", "pybind11", "nvidia-cuda-runtime")


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def borrow(requirements, folder, wheels=()):
    """Link the installed third-party packages that `requirements` need into `folder`."""
    ours = {canonicalize_name(d.name): d for d in metadata.distributions(path=[*map(str, wheels)])}
    pending, seen = [*map(Requirement, requirements)], set()
    while pending:
        wanted = pending.pop()
        name = canonicalize_name(wanted.name)
        found = ours.get(name) or next(iter(metadata.distributions(name=name)), None)
        if found is None or (name, *wanted.extras) in seen:
            continue
        seen.add((name, *wanted.extras))
        for need in map(Requirement, found.requires or []):
            extras = wanted.extras or [""]
            if not need.marker or any(need.marker.evaluate({"extra": e}) for e in extras):
                pending.append(need)
        if name not in ours:
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (folder / top).is_symlink():
                    (folder / top).symlink_to(found.locate_file(top))


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        (self.site_packages,) = folder.glob("lib/python*/site-packages")

    def install(self, *arguments, **variables):
        pip = (sys.executable, "-m", "pip", "--isolated", "--python", self.folder / "bin/python")
        offline = ("--no-index", "--no-build-isolation", "--no-cache-dir")
        run(*pip, "install", *offline, *arguments, cwd=self.folder, **variables)

    def run(self, program, *arguments, **variables):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, **variables)

    def installed(self):
        found = metadata.distributions(path=[str(self.site_packages)])
        return {canonicalize_name(distribution.name) for distribution in found}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so", "build")
    for name in ("packages", "previous_kernels"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=leftovers)
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    for package in PACKAGES:
        build = (sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check")
        subprocess.run([*build, "-o", folder, repository / "packages" / package], check=True)
    return folder


@pytest.fixture(scope="module", params=["wheels", "sdists", "git"])
def everything(request, repository, dist, tmp_path_factory):
    """An environment with all four packages, installed in one of the three ways."""
    sources = {
        "wheels": ["--find-links", dist, "fa-bench"],
        "sdists": dist.glob("*.tar.gz"),
        "git": [f"git+{repository.as_uri()}#subdirectory=packages/{name}" for name in PACKAGES],
    }
    environment = Environment(tmp_path_factory.mktemp(request.param))
    borrow(["fa-bench", "fa-kernels[nvrtc]"], environment.site_packages, dist.glob("*.whl"))
    builders = tmp_path_factory.mktemp("builders")
    borrow(BUILDERS, builders)
    environment.install(*sources[request.param], PYTHONPATH=str(builders))
    return environment


def test_fa_configs_brings_nothing_else(dist, tmp_path):
    environment = Environment(tmp_path)
    environment.install("--find-links", dist, "fa-configs")
    assert environment.installed() == {"fa-configs"}
    script = "import fa_configs; print(len(fa_configs.get_kernel_configs('tune')))"
    assert environment.run("python", "-c", script) == "80\n"


def test_fa_profile_brings_no_torch(dist, tmp_path):
    environment = Environment(tmp_path)
    borrow(["fa-profile"], environment.site_packages, dist.glob("*.whl"))
    environment.install("--find-links", dist, "fa-profile")
    assert not environment.installed() & {"torch", "fa-kernels", "cuda-bindings"}
    (tmp_path / "build.log").write_text(
        "ptxas info    : Compiling entry function 'k' for 'sm_90a'\n"
        "ptxas info    : Function properties for k\n"
        "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"
        "ptxas info    : Used 42 registers\n"
    )
    (record,) = json.loads(environment.run("fa-profile", "ptxas", "build.log", "--json"))
    assert record["used_registers"] == 42


def test_every_source_file_is_installed(everything, repository):
    for package in PACKAGES:
        source = repository / "packages" / package / "src"
        expected = [
            Path(folder, name).relative_to(source)
            for folder, _, names in os.walk(source / package.replace("-", "_"), followlinks=True)
            for name in names
        ]
        assert [path for path in expected if not (everything.site_packages / path).is_file()] == []
    assert (everything.site_packages / "fa_kernels/csrc/previous_kernels/README.md").is_file()


def test_launcher_imports_and_nvrtc_is_found(everything):
    script = """
from fa_kernels.compiler import nvrtc
from fa_kernels.runtime import _launcher
print(_launcher.__file__)
print(nvrtc.compile_text("__global__ void k() {}", "k", ["-arch=sm_80"], "CUBIN")[0][1:4].decode())
"""
    launcher, magic = everything.run("python", "-c", script).splitlines()
    assert Path(launcher).is_relative_to(everything.folder)
    assert magic == "ELF"


def test_fa_bench_runs_a_step_of_the_ladder(everything):
    table = everything.run("fa-bench", "time", "--version", "src_15", "--seq-lens", "512")
    assert "src_15" in table


def test_flash_attn_func_runs(everything):
    script = """
import torch, fa_kernels
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
q, k, v = torch.randn(3, 1, 128, 1, 128, dtype=torch.bfloat16, device=device)
with fa_kernels.emulate("sm_90a"):
    out = fa_kernels.flash_attn_func(q, k, v)
q, k, v, out = (tensor.squeeze().double() for tensor in (q, k, v, out))
print((out - (q @ k.T / 128**0.5).softmax(-1) @ v).abs().max().item())
"""
    assert float(everything.run("python", "-c", script)) < 1e-2
