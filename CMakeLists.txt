cmake_minimum_required(VERSION 3.20)
project(rorqual LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

add_library(core STATIC
  csrc/isa/detect.cpp
  csrc/isa/portable.cpp
  csrc/ops/attention.cpp
  csrc/ops/block_index.cpp
  csrc/ops/convolution.cpp
  csrc/ops/delay.cpp
  csrc/ops/draft.cpp
  csrc/ops/elementwise.cpp
  csrc/ops/engram.cpp
  csrc/ops/experts.cpp
  csrc/ops/head.cpp
  csrc/ops/latent.cpp
  csrc/ops/product.cpp
  csrc/ops/recurrence.cpp
  csrc/ops/router.cpp
  csrc/ops/sample.cpp
  csrc/ops/selection.cpp
  csrc/ops/share.cpp
  csrc/ops/sparse_attention.cpp
  csrc/ops/spread.cpp
  csrc/ops/streams.cpp
  csrc/ops/tokens.cpp
  csrc/runtime/exchange.cpp
  csrc/runtime/memory.cpp
  csrc/runtime/packing.cpp
  csrc/runtime/pool.cpp
  csrc/runtime/program.cpp
  csrc/runtime/step.cpp
  csrc/runtime/tiling.cpp)
target_include_directories(core PUBLIC csrc)
target_link_libraries(core PUBLIC Threads::Threads)
# The same bits everywhere: the compiler may neither fuse nor reorder arithmetic, whatever CXXFLAGS say.
target_compile_options(core PUBLIC -fno-fast-math -ffp-contract=off -fno-math-errno -Wall)

option(RORQUAL_AVX512 "Build the AVX-512 kernels, which take half of the time" ON)
option(RORQUAL_AVX_VNNI "Build the AVX-VNNI kernels, if the assembler knows them" ON)
function(add_isa name)
  target_sources(core PRIVATE csrc/isa/${name}.cpp)
  set_source_files_properties(csrc/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon -march=armv8.2-a+dotprod)
  add_isa(i8mm -march=armv8.2-a+dotprod+i8mm -Wno-unused-function)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about the deliberately undefined values inside its own AVX-512 intrinsics.
  set(avx512 ${avx2} -mavx512f -mavx512bw -Wno-uninitialized
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_isa(avx2 ${avx2})
  if(RORQUAL_AVX512)
    add_isa(avx512 ${avx512})
    add_isa(avx512_vnni ${avx512} -mavx512vnni)
    set_property(SOURCE csrc/isa/detect.cpp APPEND PROPERTY COMPILE_DEFINITIONS RORQUAL_AVX512)
  endif()
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[int main() { asm("%{vex%} vpdpbusd %%ymm0, %%ymm0, %%ymm0" :); }]]
    ASSEMBLES_AVX_VNNI)
  if(RORQUAL_AVX_VNNI AND ASSEMBLES_AVX_VNNI)
    add_isa(avx_vnni ${avx2})
    set_property(SOURCE csrc/isa/detect.cpp APPEND PROPERTY COMPILE_DEFINITIONS RORQUAL_AVX_VNNI)
  endif()
endif()

option(RORQUAL_CHECK "Build the check in csrc/tests instead of the Python module" OFF)
if(RORQUAL_CHECK)
  add_executable(check
    csrc/tests/emulation.cpp
    csrc/tests/kernels.cpp
    csrc/tests/main.cpp
    csrc/tests/programs.cpp
    csrc/tests/recurrent.cpp
    csrc/tests/references.cpp)
  target_link_libraries(check PRIVATE core)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_STATIC csrc/bindings.cpp csrc/group_bindings.cpp)
target_link_libraries(_native PRIVATE core)
install(TARGETS _native LIBRARY DESTINATION rorqual/backends/cpu)
