// The CUDA driver, opened at run time so that the module imports on a machine without one.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace fa {

// cuda.h renames some functions (cuCtxPushCurrent is cuCtxPushCurrent_v2). Passing the name
// through two macros looks up the renamed one.
#define FA_QUOTE(name) #name
#define FA_DRIVER_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(FA_QUOTE(name)))

class Driver {
  void* library_;  // first, because the members below are looked up in it; never closed

 public:
  explicit Driver(const std::string& library) : library_(open(library)) {
    check(cuInit(0),
          "Starting the NVIDIA driver (does `nvidia-smi` list a GPU, and does "
          "CUDA_VISIBLE_DEVICES allow it?)");
  }

  void check(CUresult result, const char* doing, const std::string& subject = "") const {
    if (result == CUDA_SUCCESS) return;
    const char* reason = nullptr;
    cuGetErrorString(result, &reason);
    throw std::runtime_error(doing + subject + " failed: " + (reason ? reason : "unknown error") +
                             " (CUDA error " + std::to_string(result) + ")");
  }

  FA_DRIVER_FUNCTION(cuInit);
  FA_DRIVER_FUNCTION(cuGetErrorString);
  FA_DRIVER_FUNCTION(cuDeviceGet);
  FA_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  FA_DRIVER_FUNCTION(cuCtxGetCurrent);
  FA_DRIVER_FUNCTION(cuCtxGetDevice);
  FA_DRIVER_FUNCTION(cuCtxPushCurrent);
  FA_DRIVER_FUNCTION(cuCtxPopCurrent);
  FA_DRIVER_FUNCTION(cuThreadExchangeStreamCaptureMode);
  FA_DRIVER_FUNCTION(cuMemAlloc);
  FA_DRIVER_FUNCTION(cuMemsetD32Async);
  FA_DRIVER_FUNCTION(cuStreamCreate);
  FA_DRIVER_FUNCTION(cuStreamDestroy);
  FA_DRIVER_FUNCTION(cuStreamGetId);
  FA_DRIVER_FUNCTION(cuStreamIsCapturing);
  FA_DRIVER_FUNCTION(cuStreamSynchronize);
  FA_DRIVER_FUNCTION(cuLibraryLoadData);
  FA_DRIVER_FUNCTION(cuLibraryGetKernel);
  FA_DRIVER_FUNCTION(cuKernelGetFunction);
  FA_DRIVER_FUNCTION(cuKernelSetAttribute);
  FA_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  FA_DRIVER_FUNCTION(cuLaunchKernelEx);

 private:
  static void* open(const std::string& library) {
    if (void* handle = dlopen(library.c_str(), RTLD_NOW)) return handle;
    throw std::runtime_error(std::string("The NVIDIA driver was not found (") + dlerror() +
                             "). Install it, or in a container pass the GPU through, as with "
                             "`docker run --gpus all`.");
  }

  void* find(const std::string& name) const {
    if (void* function = dlsym(library_, name.c_str())) return function;
    throw std::runtime_error("The NVIDIA driver is too old: it lacks " + name +
                             ". Update it to release 525 or newer.");
  }
};

}  // namespace fa
