import ctypes
import dataclasses
import subprocess
import sys

import pytest
from cuda.bindings import nvrtc as bindings

from fa_configs.enums import DType, SoftmaxMode
from fa_kernels.compiler import nvrtc
from fa_kernels.compiler.compile import (
    architecture_to_compile,
    compile_kernel,
    compile_many,
    compile_ptx,
)
from fa_kernels.compiler.headers import included_headers
from fa_kernels.compiler.nvrtc import CompileError
from fa_kernels.compiler.source import KernelSource, instantiate, leaf_fields
from fa_kernels.compiler.structs import StructReader

HEADER = """
#include "ptx/kernel.cuh"
#include "factor.cuh"
namespace fa {
struct bf16 { short bits; };
enum class SoftmaxMode { plain, lazy };
}
template <class Config> struct Store {
  struct Target { int* data; int index; };
  struct Params { int unused[3]; Target target; };
  static constexpr int kThreads = 64, kMinCtasPerSm = 1, kSharedBytes = 16;
  static_assert(sizeof(typename Config::Element) == 2 && Config::mode == fa::SoftmaxMode::lazy);
  static void run(const Params& params) {
    params.target.data[params.target.index] = Config::scaled ? kFactor * Config::value : 0;
  }
};
"""


@dataclasses.dataclass
class Config:
    dtype: DType = DType.BF16
    mode: SoftmaxMode = SoftmaxMode.LAZY
    scaled: bool = True
    value: int = 1111


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


TARGET = struct(data=ctypes.c_void_p, index=ctypes.c_int)


@pytest.fixture
def make_source(tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "store.cuh").write_text(HEADER)
    (tmp_path / "factor.cuh").write_text("constexpr int kFactor = 3;")
    arguments = {
        "symbol": "store",
        "header": str(tmp_path / "store.cuh"),
        "kernel": "Store<Config>",
        "structs": {"Config": Config()},
        "params": struct(unused=ctypes.c_int * 3, target=TARGET),
        "threads": 64,
        "shared_bytes": 16,
    }
    return lambda **changes: instantiate(**arguments | changes)


def test_config_reaches_the_code(make_source):
    assert "3333" in compile_ptx(make_source(), "sm_90a")


def test_log_is_kept_per_architecture(make_source):
    for arch in ("sm_80", "sm_90a", "sm_80"):
        assert f"entry function 'store' for '{arch}'" in compile_kernel(make_source(), arch).log


def test_every_capability_that_nvrtc_knows_gets_its_own_cubin(make_source):
    capabilities = [each for each in nvrtc.capabilities() if each >= (8, 0)]
    assert (8, 7) in capabilities
    for major, minor in capabilities:
        arch = architecture_to_compile(major, minor)
        assert f"for 'sm_{major}{minor}" in compile_kernel(make_source(), arch).log


def test_a_gpu_that_is_newer_than_nvrtc(make_source, monkeypatch):
    monkeypatch.setattr(nvrtc, "capabilities", lambda: ((7, 5), (8, 6), (8, 7), (9, 0), (12, 0)))
    assert [architecture_to_compile(*gpu) for gpu in [(8, 8), (12, 1)]] == ["sm_86", "sm_120"]
    for major, minor in [(9, 1), (11, 0)]:
        with pytest.raises(CompileError, match=f"for sm_{major}{minor}: it knows sm_86, .*newer"):
            architecture_to_compile(major, minor)
    with pytest.raises(CompileError, match=r"NVRTC \d+\.\d+ cannot compile for sm_121"):
        compile_kernel(make_source(), "sm_121")


# The accumulator is read while its wgmma may still run, so ptxas has to wait for each one.
SERIALIZED = """
extern "C" __global__ void early_read(float* out, unsigned long long descriptor) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < 2; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, "
                 "1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(descriptor));
    d[0] *= out[i];
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  out[threadIdx.x] = d[0] + d[1] + d[2] + d[3];
}
"""


@pytest.mark.filterwarnings("error")
def test_serialized_wgmma_warns_on_a_cache_hit_too(make_source):
    compile_kernel(make_source(), "sm_90a")
    folders = set()
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=r"NVRTC \d+\.\d+ serialized the wgmma"):
            folders.add(
                compile_kernel(KernelSource("early_read", SERIALIZED, 128, 0), "sm_90a").folder
            )
    assert len(folders) == 1


def test_only_included_headers_invalidate(make_source, tmp_path):
    first = compile_kernel(make_source(), "sm_80")
    (tmp_path / "unrelated.cuh").write_text("int x;")
    assert compile_kernel(make_source(), "sm_80") == first
    (tmp_path / "factor.cuh").write_text("constexpr int kFactor = 5;")
    assert compile_kernel(make_source(), "sm_80").cubin != first.cubin


def test_compiler_version_invalidates(make_source, monkeypatch):
    first = compile_kernel(make_source(), "sm_80")
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 0))
    assert compile_kernel(make_source(), "sm_80").folder != first.folder


def test_structs_are_read_from_their_headers(tmp_path):
    (tmp_path / "pair.h").write_text(
        "struct Pair {\n  const int* data;  // float no;\n  u32 n;\n};"
    )
    (tmp_path / "outer.h").write_text(
        '#include "pair.h"\nconstexpr int kN = 3;\nstruct Outer : Pair {\n  float a, b[kN];\n'
        "  Pair pair;\n\n  int sum() const { int local; }\n};\nstruct Odd { double x; };"
    )
    read = StructReader(tmp_path).read
    assert leaf_fields(outer := read("outer.h", "Outer")) == {
        "data": (0, 8),
        "n": (8, 4),
        "a": (12, 4),
        "b": (16, 12),
        "pair.data": (32, 8),
        "pair.n": (40, 4),
    }
    assert type(outer().pair) is read("pair.h", "Pair")
    with pytest.raises(TypeError, match=r"outer\.h has no struct double"):
        read("outer.h", "Odd")


def test_include_order_and_cycles(tmp_path):
    files = {"twin/a.h": '#include "b.h"', "real/a.h": "hidden", "real/b.h": '#include "a.h" //'}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    headers = included_headers('#include "a.h"', [tmp_path / "twin", tmp_path / "real"])
    # A header's own folder comes first, as it does for the compiler.
    assert [*headers.values()] == [files["twin/a.h"], files["real/b.h"], files["real/a.h"]]
    (tmp_path / "real/a.h").unlink()
    assert len(included_headers('#include "a.h"', [tmp_path / "twin", tmp_path / "real"])) == 2


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"threads": 128}, "kThreads == 128"),
        ({"shared_bytes": 0}, "kSharedBytes == 0"),
        ({"params": struct(unused=ctypes.c_int * 3)}, r"sizeof\(Kernel::Params\)"),
        ({"params": struct(target=TARGET, unused=ctypes.c_int * 3)}, r"target.data\) == 0"),
        ({"params": struct(unused=ctypes.c_int * 4, target=TARGET)}, r"unused\) == 16"),
    ],
)
def test_python_and_cpp_must_agree(make_source, mistake, named):
    with pytest.raises(CompileError, match=f"Python expects .*{named}"):
        compile_kernel(make_source(**mistake), "sm_80")


def test_field_without_a_cpp_spelling(make_source):
    with pytest.raises(TypeError, match=r"value=0\.5"):
        make_source(structs={"Config": Config(value=0.5)})


def test_compile_many_keeps_order_and_goes_on(make_source):
    sources = [make_source(symbol="a"), make_source(threads=1), make_source(symbol="b")]
    first, refused, last = compile_many(sources, "sm_80")
    assert (first.source.symbol, last.source.symbol) == ("a", "b")
    assert isinstance(refused, CompileError)


def test_missing_nvrtc(monkeypatch):
    def missing():
        raise RuntimeError("Failure finding libnvrtc.so")

    monkeypatch.setattr(bindings, "nvrtcVersion", missing)
    with pytest.raises(RuntimeError, match=r"NVRTC.*was not found.*pip install"):
        nvrtc.version.__wrapped__()


def test_compiler_needs_no_torch():
    script = "import sys, fa_kernels.compiler.compile; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
