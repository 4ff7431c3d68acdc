// A TMA tensor map that lacks only its address.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "driver.h"

namespace fa {

// How much a miss in L2 fetches from memory.
constexpr CUtensorMapL2promotion kL2Promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;

class TensorMapLayout {
 public:
  // `spec` is a TensorMapSpec, which has checked its own values.
  explicit TensorMapLayout(pybind11::handle spec)
      : element_(kElements.at(spec.attr("element").cast<std::string>())),
        swizzle_(kSwizzles.at(spec.attr("swizzle_bytes").cast<int>())),
        offset_bytes_(spec.attr("offset_bytes").cast<int64_t>()),
        dims_(spec.attr("dims").cast<std::vector<cuuint64_t>>()),
        strides_bytes_(spec.attr("strides_bytes").cast<std::vector<cuuint64_t>>()),
        box_(spec.attr("box").cast<std::vector<cuuint32_t>>()) {
    strides_bytes_.push_back(0);  // never read, but the driver refuses a null array at rank 1
  }

  CUresult encode(const Driver& driver, CUtensorMap* map, uintptr_t address) const {
    static constexpr cuuint32_t kEveryElement[] = {1, 1, 1, 1, 1};
    return driver.cuTensorMapEncodeTiled(
        map, element_, dims_.size(), reinterpret_cast<void*>(address + offset_bytes_), dims_.data(),
        strides_bytes_.data(), box_.data(), kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_,
        kL2Promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);  // out of bounds reads as zero
  }

 private:
  static inline const std::map<std::string, CUtensorMapDataType> kElements = {
      {"fp16", CU_TENSOR_MAP_DATA_TYPE_FLOAT16},
      {"bf16", CU_TENSOR_MAP_DATA_TYPE_BFLOAT16},
      {"fp32", CU_TENSOR_MAP_DATA_TYPE_FLOAT32}};
  static inline const std::map<int, CUtensorMapSwizzle> kSwizzles = {
      {0, CU_TENSOR_MAP_SWIZZLE_NONE},
      {32, CU_TENSOR_MAP_SWIZZLE_32B},
      {64, CU_TENSOR_MAP_SWIZZLE_64B},
      {128, CU_TENSOR_MAP_SWIZZLE_128B}};

  CUtensorMapDataType element_;
  CUtensorMapSwizzle swizzle_;
  int64_t offset_bytes_;
  std::vector<cuuint64_t> dims_;
  std::vector<cuuint64_t> strides_bytes_;
  std::vector<cuuint32_t> box_;
};

}  // namespace fa
