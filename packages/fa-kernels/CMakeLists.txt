# Builds the launcher only. The kernels are compiled at run time.
cmake_minimum_required(VERSION 3.18...3.30)
project(fa_kernels LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# cuda.h comes from the nvidia-cuda-runtime wheel, or else from an installed toolkit.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
  OUTPUT_VARIABLE nvidia_wheels
  ERROR_QUIET)
find_path(
  CUDA_H_DIR cuda.h REQUIRED
  HINTS ${nvidia_wheels} ENV CUDA_HOME ENV CUDA_PATH
  PATHS /usr/local/cuda
  PATH_SUFFIXES cu13/include cuda_runtime/include include)

# NO_EXTRAS: link-time optimisation of one file would only slow the build.
pybind11_add_module(_launcher NO_EXTRAS launcher/module.cpp)
target_compile_features(_launcher PRIVATE cxx_std_17)
target_compile_options(_launcher PRIVATE -O2 -Wall -Wextra)
target_include_directories(_launcher SYSTEM PRIVATE "${CUDA_H_DIR}")
target_link_libraries(_launcher PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _launcher DESTINATION fa_kernels/runtime)
