// A GPU, and a kernel loaded on it.
#pragma once

#include <string>

#include "driver.h"

namespace fa {

struct Device {
  Driver driver;
  CUdevice handle;
  CUcontext context;  // the primary context, which torch uses too

  Device(int index, const std::string& library) : driver(library) {
    driver.check(driver.cuDeviceGet(&handle, index), "Opening GPU ", std::to_string(index));
    driver.check(driver.cuDevicePrimaryCtxRetain(&context, handle), "Creating a CUDA context");
  }

  bool primary_is_current() const {
    CUcontext current;
    return driver.cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == context;
  }
};

// Makes a device current for a scope. A new thread has no context, and a thread working on
// another GPU has the wrong one. Any context of the right device, such as a green one, is kept:
// torch's default stream belongs to whichever is current.
class CurrentDevice {
 public:
  explicit CurrentDevice(const Device& device) : driver_(device.driver) {
    CUcontext current;
    driver_.check(driver_.cuCtxGetCurrent(&current), "Reading the CUDA context");
    pushed_ = current != device.context && !(current && is_current(device));
    if (pushed_) driver_.check(driver_.cuCtxPushCurrent(device.context), "Switching GPU");
  }
  CurrentDevice(const CurrentDevice&) = delete;
  ~CurrentDevice() {
    CUcontext ours;
    if (pushed_) driver_.cuCtxPopCurrent(&ours);
  }

 private:
  bool is_current(const Device& device) const {
    CUdevice current;
    return driver_.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == device.handle;
  }

  const Driver& driver_;
  bool pushed_;
};

// Lets this thread allocate while a CUDA graph is being captured, as loading a module does.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) { exchange(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { exchange(); }

 private:
  void exchange() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Loaded as a library, which serves every context. It is never unloaded: a captured graph may
// replay the kernel at any later time.
struct Kernel {
  Device device;
  std::string symbol;
  int threads;
  int shared_bytes;
  CUkernel handle;
  CUfunction in_primary = nullptr;

  Kernel(const Device& device, const std::string& cubin, const std::string& symbol, int threads,
         int shared_bytes)
      : device(device), symbol(symbol), threads(threads), shared_bytes(shared_bytes) {
    const Driver& driver = device.driver;
    CurrentDevice current(device);
    RelaxedCapture relaxed(driver);
    const std::string hint = symbol + " (is the driver older than NVRTC's major CUDA version?)";
    CUlibrary library;
    driver.check(
        driver.cuLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "Loading ", hint);
    driver.check(driver.cuLibraryGetKernel(&handle, library, symbol.c_str()), "Finding ", hint);
    driver.check(driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                             shared_bytes, handle, device.handle),
                 "Reserving shared memory for ", symbol);
    CUfunction loaded;  // libraries load lazily, and this makes the driver do it now
    driver.check(driver.cuKernelGetFunction(&loaded, handle), "Loading ", hint);
    if (device.primary_is_current()) in_primary = loaded;
  }

  // The driver takes the handle too, but then looks the function up at every launch.
  CUfunction function() const {
    return in_primary && device.primary_is_current() ? in_primary
                                                     : reinterpret_cast<CUfunction>(handle);
  }
};

}  // namespace fa
