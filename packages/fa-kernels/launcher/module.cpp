// The end of every attention call: allocate the workspace, fill in addresses and strides, and
// launch. It links against no torch, and so survives torch's upgrades.
#include "bound_kernel.h"
#include "streams.h"
#include "tensor_map.h"

namespace fa {

// Each run works on its own copy of the params, so any thread may call it.
class Launcher {
 public:
  Launcher(int index, const std::string& library, py::object current_stream, py::object allocate)
      : device_(index, library),
        streams_(device_),
        anchor_(device_),
        current_stream_(std::move(current_stream)),
        allocate_(std::move(allocate)) {}

  bool uses_scratch = true;  // tests turn it off, to give each call memory that is full of NaN

  const Anchor& anchor() const { return anchor_; }

  Kernel load(const std::string& cubin, const std::string& symbol, int threads, int shared_bytes) {
    return {device_, cubin, symbol, threads, shared_bytes};
  }

  // `Backend.run` in runtime/backend.py describes the arguments.
  void run(const py::list& launches, const py::dict& given, const py::dict& workspace) {
    CurrentDevice current(device_);
    const auto stream = reinterpret_cast<CUstream>(current_stream_().cast<uintptr_t>());
    std::vector<Argument> arguments;
    arguments.reserve(given.size() + workspace.size());
    for (const auto& [name, object] : given) {
      arguments.push_back(Argument::of_object(name, object, anchor_.address()));
    }
    // Freed on return. Torch's allocator gives it out again only behind our launches on the stream.
    py::object memory;
    Streams::Loan loan;
    if (!workspace.empty()) memory = place(workspace, arguments, stream, loan);
    for (const py::handle launch : launches) run_one(launch, arguments, stream);
  }

 private:
  static constexpr size_t kMaxParamsBytes = 4096, kBufferAlignment = 256;

  // Lays the buffers out end to end and appends them to `arguments`. Returns what it allocated.
  py::object place(const py::dict& workspace, std::vector<Argument>& arguments, CUstream stream,
                   Streams::Loan& loan) {
    std::vector<std::pair<size_t, size_t>> to_zero;
    const size_t first = arguments.size();
    size_t total = 0;
    for (const auto& [name, object] : workspace) {
      const auto buffer = py::reinterpret_borrow<py::tuple>(object);
      Argument& argument = arguments.emplace_back(Argument{name, total});
      const size_t bytes =
          argument.make_contiguous(buffer[0]) * buffer[1].attr(itemsize_).cast<size_t>();
      if (bytes && buffer[2].cast<bool>()) to_zero.emplace_back(total, bytes);
      total += (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
    }
    if (uses_scratch && total <= Streams::kScratchBytes) streams_.lend_scratch(stream, loan);
    py::object memory = loan.address ? py::none() : allocate_(total);
    const auto base = loan.address ? loan.address : memory.attr(data_ptr_)().cast<CUdeviceptr>();
    for (size_t i = first; i < arguments.size(); i++) arguments[i].value += base;
    for (const auto& [offset, bytes] : to_zero) {
      const Driver& driver = device_.driver;
      driver.check(driver.cuMemsetD32Async(base + offset, 0, (bytes + 3) / 4, stream),
                   "Clearing the workspace");
    }
    return memory;
  }

  void run_one(py::handle launch, const std::vector<Argument>& arguments, CUstream stream) {
    const auto blocks = launch.attr(blocks_).cast<unsigned>();
    const auto cluster_size = launch.attr(cluster_size_).cast<unsigned>();
    if (blocks == 0) return;
    auto& kernel = launch.attr(kernel_).attr(loaded_).cast<BoundKernel&>();

    alignas(128) char params[kMaxParamsBytes];
    Py_buffer sized;
    if (PyObject_GetBuffer(launch.attr(params_).ptr(), &sized, PyBUF_SIMPLE) != 0) {
      throw py::error_already_set();
    }
    const bool fits = size_t(sized.len) <= kMaxParamsBytes;
    if (fits) std::memcpy(params, sized.buf, sized.len);
    PyBuffer_Release(&sized);
    if (!fits) throw py::value_error("params exceed 4096 bytes");

    kernel.fill(params, arguments);
    if (launch.attr(uses_counter_).cast<bool>()) {
      const CUdeviceptr counter = streams_.counter_for(stream);
      std::memcpy(params + kernel.counter_offset.value(), &counter, sizeof(counter));
    }
    const bool starts_early = launch.attr(starts_early_).cast<bool>();
    py::gil_scoped_release unlocked;  // a launch blocks while the GPU's queue is full
    kernel.launch(params, blocks, cluster_size, starts_early, stream);
  }

  // Python's cache of attributes finds an interned name by its address.
  static py::str interned(const char* name) {
    return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(name));
  }

  Device device_;
  Streams streams_;
  Anchor anchor_;
  py::object current_stream_, allocate_;
  const py::str kernel_ = interned("kernel"), loaded_ = interned("loaded"),
                params_ = interned("params"), blocks_ = interned("blocks"),
                cluster_size_ = interned("cluster_size"), uses_counter_ = interned("uses_counter"),
                starts_early_ = interned("starts_early"), itemsize_ = interned("itemsize"),
                data_ptr_ = interned("data_ptr");
};

}  // namespace fa

PYBIND11_MODULE(_launcher, module) {
  using namespace fa;

  module.def("describe", &describe);

  py::class_<Anchor>(module, "Anchor")
      .def_property_readonly("address", &Anchor::address)
      .def("encode_tensor_map", &Anchor::encode_tensor_map);

  py::class_<Kernel>(module, "Kernel");

  py::class_<BoundKernel>(module, "BoundKernel")
      .def(py::init<const Kernel&, const std::vector<BoundKernel::PlacedSlot>&,
                    std::optional<size_t>>());

  py::class_<Launcher>(module, "Launcher")
      .def(py::init<int, const std::string&, py::object, py::object>())
      .def_property_readonly("anchor", &Launcher::anchor)
      .def_readwrite("uses_scratch", &Launcher::uses_scratch)
      .def("load", &Launcher::load)
      .def("run", &Launcher::run);
}
