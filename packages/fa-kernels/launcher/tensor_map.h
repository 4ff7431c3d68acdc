// TMA tensor maps, and the buffer that all of them start at.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "device.h"

namespace fa {

// How much a miss in L2 fetches from memory: one row of a box.
constexpr CUtensorMapL2promotion kL2Promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;

// TMA makes dummy reads up to 128 KB past a map's base address, and no tensor promises that so much
// is mapped. The anchor does. It is never freed: a captured graph may use it at any later time.
class Anchor {
 public:
  explicit Anchor(const Device& device) : device_(device) {
    CurrentDevice current(device);
    RelaxedCapture relaxed(device.driver);
    device.driver.check(device.driver.cuMemAlloc(&address_, kBytes), "Allocating 1 MB on the GPU");
  }

  CUdeviceptr address() const { return address_; }

  // `spec` is a TensorMapSpec, which has checked its own values.
  pybind11::bytes encode_tensor_map(pybind11::handle spec) const {
    static constexpr cuuint32_t kEveryElement[] = {1, 1, 1, 1};
    const auto element = kElements.at(spec.attr("element_bytes").cast<int>());
    const auto swizzle = kSwizzles.at(spec.attr("swizzle_bytes").cast<int>());
    const auto dims = spec.attr("dims").cast<std::vector<cuuint64_t>>();
    const auto box = spec.attr("box").cast<std::vector<cuuint32_t>>();
    const auto strides_bytes = spec.attr("strides_bytes").cast<std::vector<cuuint64_t>>();

    CurrentDevice current(device_);
    alignas(128) CUtensorMap map;
    const CUresult result = device_.driver.cuTensorMapEncodeTiled(
        &map, element, dims.size(), reinterpret_cast<void*>(address_), dims.data(),
        strides_bytes.data(), box.data(), kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
        kL2Promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);  // out of bounds reads as zero
    device_.driver.check(result, "Encoding a tensor map",
                         " (set FA_PORTABLE=1 to run the portable kernels, which need none)");
    return {reinterpret_cast<const char*>(&map), sizeof(map)};
  }

 private:
  static constexpr size_t kBytes = 1 << 20;
  // Boxes are only copied, so the size is all that matters of a type.
  static inline const std::map<int, CUtensorMapDataType> kElements = {
      {1, CU_TENSOR_MAP_DATA_TYPE_UINT8},
      {2, CU_TENSOR_MAP_DATA_TYPE_UINT16},
      {4, CU_TENSOR_MAP_DATA_TYPE_UINT32}};
  static inline const std::map<int, CUtensorMapSwizzle> kSwizzles = {
      {0, CU_TENSOR_MAP_SWIZZLE_NONE},
      {32, CU_TENSOR_MAP_SWIZZLE_32B},
      {64, CU_TENSOR_MAP_SWIZZLE_64B},
      {128, CU_TENSOR_MAP_SWIZZLE_128B}};

  Device device_;
  CUdeviceptr address_;
};

}  // namespace fa
