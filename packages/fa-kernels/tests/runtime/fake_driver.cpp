// A stand-in for libcuda with two GPUs. It keeps the real driver's rules about contexts and graph
// capture, and records the calling thread's last launch instead of running it.
#include <cuda.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

// What a tensor map holds here: the arguments that it was encoded from.
struct EncodedMap {
  uint64_t address, dims[5], strides[4];
  uint32_t box[5], rank, element, swizzle;
};

struct LaunchRecord {
  uint64_t count, device, blocks, threads, shared_bytes, stream, cluster_size, green;
  char params[256];
};

namespace {
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local LaunchRecord last;

constexpr intptr_t kGreen = 16;  // a green context's handle is this much above the primary one's

CUcontext context_of(intptr_t device) { return reinterpret_cast<CUcontext>(device + 1); }
CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }

// The only stream that the launcher creates, and what is waiting on it.
const CUstream kOwnStream = reinterpret_cast<CUstream>(0xC0FFEE);
uint64_t queued_begin, queued_end;

struct Function {
  unsigned max_shared_bytes[2] = {48 << 10, 48 << 10};  // on each GPU
  CUcontext context = nullptr;                          // a kernel has none, and serves all
};
}  // namespace

extern "C" {
// The tests' own controls.
int capturing = 0, init_result = 0, launch_result = 0, encode_result = 0, modules_loaded = 0,
    maps_encoded = 0;
uint64_t last_allocation = 0, last_allocation_bytes = 0, zeroed_begin = 0, zeroed_end = 0;
const LaunchRecord* last_launch() { return &last; }
int current_device() { return reinterpret_cast<intptr_t>(current()) % kGreen - 1; }
void set_green_context(int device) { contexts = {context_of(kGreen + device)}; }
int capture_is_strict() { return capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL; }
void set_device(int device) { contexts = {context_of(device)}; }
}

CUresult cuInit(unsigned) { return CUresult(init_result); }

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the fake driver says no";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return index < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device();
  return current() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = current();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (capturing && capture_is_strict()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  *address = last_allocation += uint64_t(1) << 46;
  last_allocation_bytes = bytes;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  *stream = kOwnStream;
  return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}

CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  *id = reinterpret_cast<uintptr_t>(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream) {
  if (value != 0) return CUDA_ERROR_INVALID_VALUE;
  if (stream != kOwnStream) {  // workspace, which the tests keep in host memory
    std::memset(reinterpret_cast<void*>(address), 0, 4 * count);
    return CUDA_SUCCESS;
  }
  queued_begin = address, queued_end = address + 4 * count;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream) {
  if (capturing && capture_is_strict()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  zeroed_begin = queued_begin, zeroed_end = queued_end;
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  if (std::memcmp(image, "\177ELF", 4) != 0) return CUDA_ERROR_INVALID_IMAGE;
  ++modules_loaded;
  *library = reinterpret_cast<CUlibrary>(new Function);
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char*) {
  *kernel = reinterpret_cast<CUkernel>(library);
  return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  auto* bound = new Function(*reinterpret_cast<Function*>(kernel));
  bound->context = current();
  *function = reinterpret_cast<CUfunction>(bound);
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  return capturing && capture_is_strict() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  reinterpret_cast<Function*>(kernel)->max_shared_bytes[device] = value;
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType element, cuuint32_t rank,
                                void* address, const cuuint64_t* dims, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  EncodedMap encoded{reinterpret_cast<uint64_t>(address), {}, {}, {}, rank, element, swizzle};
  if (reinterpret_cast<uintptr_t>(map) % 64 || encoded.address % 16) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  std::memcpy(encoded.dims, dims, rank * sizeof(*dims));
  std::memcpy(encoded.strides, strides, (rank - 1) * sizeof(*strides));
  std::memcpy(encoded.box, box, rank * sizeof(*box));
  ++maps_encoded;
  std::memcpy(map, &encoded, sizeof(encoded));
  return CUresult(encode_result);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments,
                          void**) {
  const Function& function = *reinterpret_cast<Function*>(handle);
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (function.context && function.context != current()) return CUDA_ERROR_INVALID_HANDLE;
  const unsigned blocks = config->gridDimX * config->gridDimY * config->gridDimZ;
  const unsigned threads = config->blockDimX * config->blockDimY * config->blockDimZ;
  const unsigned shared_bytes = config->sharedMemBytes;
  if (blocks == 0 || shared_bytes > function.max_shared_bytes[current_device()])
    return CUDA_ERROR_INVALID_VALUE;
  const bool has_clusters =
      config->numAttrs == 1 && config->attrs->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  const unsigned cluster_size = has_clusters ? config->attrs->value.clusterDim.x : 0;
  last = {last.count + 1, uint64_t(current_device()),
          blocks,         threads,
          shared_bytes,   reinterpret_cast<uint64_t>(config->hStream),
          cluster_size,   reinterpret_cast<intptr_t>(current()) > kGreen};
  std::memcpy(last.params, arguments[0], sizeof(last.params));
  return CUresult(launch_result);
}
