cmake_minimum_required(VERSION 3.20)
project(pykernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # It could inline one instruction set's code into another's.

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

include_directories(csrc)
# Kernels fuse a multiply and an add only where they say so, so that a tile's edge rounds as its middle does.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-trapping-math)

file(GLOB PORTABLE_SOURCES CONFIGURE_DEPENDS csrc/core/*.cpp csrc/core/*/*.cpp csrc/cpu/*.cpp)
file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS csrc/cpu/kernels/*.cpp)
file(GLOB BINDING_SOURCES CONFIGURE_DEPENDS csrc/bindings/*.cpp)

# Precompiled, since every file reads them.
set(STANDARD_HEADERS <algorithm> <complex> <functional> <memory> <optional> <sstream> <variant> <vector>)

add_library(portable OBJECT ${PORTABLE_SOURCES})
target_precompile_headers(portable PRIVATE ${STANDARD_HEADERS})
pybind11_add_module(_native NO_EXTRAS ${BINDING_SOURCES})
# In one piece, since most of each file's time goes on the same templates of pybind11.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_native PRIVATE portable Threads::Threads ${CMAKE_DL_LIBS})

function(add_instruction_set name)
  string(TOUPPER ${name} macro)
  add_library(kernels_${name} OBJECT ${KERNEL_SOURCES})
  target_compile_definitions(kernels_${name} PRIVATE PK_ISA=${name} PK_${macro})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_precompile_headers(kernels_${name} PRIVATE ${STANDARD_HEADERS} csrc/cpu/kernels/vector.h)
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

# Its many loops are unrolled by hand. At -O3 the compiler makes several copies of each, to no gain.
set_source_files_properties(csrc/cpu/kernels/spmv_block.cpp PROPERTIES COMPILE_OPTIONS -O2)

# Oldest first. Of an inline function that several of these compile, the linker keeps the first copy, and
# that must be one that every caller's processor can run.
add_instruction_set(generic -O2 -ftree-vectorize)  # It is seldom chosen, and compiles much sooner so.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()

if(NVCC)
  include(csrc/cuda/build.cmake)
endif()
