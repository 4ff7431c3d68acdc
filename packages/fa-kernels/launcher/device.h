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

  std::string name() const {
    char text[256];
    driver.check(driver.cuDeviceGetName(text, sizeof(text), handle), "Reading the GPU's name");
    return text;
  }

  template <CUdevice_attribute kAttribute>
  int attribute() const {
    int value;
    driver.check(driver.cuDeviceGetAttribute(&value, kAttribute, handle), "Querying the GPU");
    return value;
  }
};

// Makes a device current for a scope. A new thread has no context, and a thread working on
// another GPU has the wrong one.
class CurrentDevice {
 public:
  explicit CurrentDevice(const Device& device) : driver_(device.driver) {
    CUcontext current;
    driver_.check(driver_.cuCtxGetCurrent(&current), "Reading the CUDA context");
    pushed_ = current != device.context;
    if (pushed_) driver_.check(driver_.cuCtxPushCurrent(device.context), "Switching GPU");
  }
  CurrentDevice(const CurrentDevice&) = delete;
  ~CurrentDevice() {
    CUcontext ours;
    if (pushed_) driver_.cuCtxPopCurrent(&ours);
  }

 private:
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

// Its module is never unloaded: a captured graph may replay the kernel at any later time.
struct Kernel {
  Device device;
  std::string symbol;
  int threads;
  int shared_bytes;
  CUfunction function;

  Kernel(const Device& device, const std::string& cubin, const std::string& symbol, int threads,
         int shared_bytes)
      : device(device), symbol(symbol), threads(threads), shared_bytes(shared_bytes) {
    const Driver& driver = device.driver;
    CurrentDevice current(device);
    RelaxedCapture relaxed(driver);
    CUmodule module;
    driver.check(driver.cuModuleLoadData(&module, cubin.data()), "Loading ",
                 symbol + " (is the driver older than NVRTC's major CUDA version?)");
    driver.check(driver.cuModuleGetFunction(&function, module, symbol.c_str()), "Finding ", symbol);
    driver.check(driver.cuFuncSetAttribute(
                     function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
                 "Reserving shared memory for ", symbol);
  }
};

}  // namespace fa
