// This folder is the CPU twin of csrc/ptx/: the same files and functions, which are documented
// there. The types need no twin, only their attributes do.
#pragma once

#define __device__
#define __forceinline__ inline

#include "../../csrc/ptx/base.cuh"
