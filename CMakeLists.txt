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

# For .ci/run on a new machine: it spends little time on code that no test there runs or inspects.
set(IS_QUICK "$ENV{PYKERNELS_QUICK_BUILD}")

include_directories(csrc)
# Kernels fuse a multiply and an add only where they say so, so that a tile's edge rounds as its middle does.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-trapping-math)

file(GLOB PORTABLE_SOURCES CONFIGURE_DEPENDS csrc/core/*.cpp csrc/core/*/*.cpp csrc/cpu/*.cpp)
file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS csrc/cpu/kernels/*.cpp)
file(GLOB BINDING_SOURCES CONFIGURE_DEPENDS csrc/bindings/*.cpp)

# Precompiled, since nearly every file reads them.
set(COMMON_HEADERS <algorithm> <complex> <functional> <memory> <optional> <sstream> <variant> <vector>
  csrc/core/errors.h csrc/core/launch.h)

add_library(portable OBJECT ${PORTABLE_SOURCES})
target_precompile_headers(portable PRIVATE ${COMMON_HEADERS})

# The bindings are a library of their own, so that they compile early and need not wait for the CUDA kernels.
function(add_module name)
  add_library(bindings${name} OBJECT ${BINDING_SOURCES})
  target_link_libraries(bindings${name} PRIVATE pybind11::module)
  # In one piece, since most of each file's time goes on the same templates of pybind11.
  set_target_properties(bindings${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  pybind11_add_module(${name} NO_EXTRAS $<TARGET_OBJECTS:bindings${name}>)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _native)
  target_link_libraries(${name} PRIVATE portable Threads::Threads ${CMAKE_DL_LIBS})
endfunction()

add_module(_native)
if(NVCC)
  include(csrc/cuda/build.cmake)
endif()

# The last one that this processor runs is left in BEST_KERNELS.
function(add_instruction_set name)
  cmake_parse_arguments(PARSE_ARGV 1 SET "" "" "FEATURES;OPTIONS")
  string(TOUPPER ${name} macro)
  list(TRANSFORM SET_FEATURES PREPEND -m OUTPUT_VARIABLE switches)
  add_library(kernels_${name} OBJECT ${KERNEL_SOURCES})
  target_compile_definitions(kernels_${name} PRIVATE PK_ISA=${name} PK_${macro})
  target_compile_options(kernels_${name} PRIVATE ${switches} ${SET_OPTIONS})
  target_precompile_headers(kernels_${name} PRIVATE ${COMMON_HEADERS} csrc/core/contraction.h csrc/cpu/kernels/vector.h)
  target_link_libraries(_native PRIVATE kernels_${name})
  foreach(feature ${SET_FEATURES})
    if(NOT "${PROCESSOR_FEATURES} " MATCHES " ${feature} ")
      if(IS_QUICK)
        target_compile_options(kernels_${name} PRIVATE -O0)
        set_target_properties(kernels_${name} PROPERTIES IS_UNOPTIMISED ON)
      endif()
      return()
    endif()
  endforeach()
  set(BEST_KERNELS kernels_${name} PARENT_SCOPE)
endfunction()

# Its many loops are unrolled by hand. At -O3 the compiler makes several copies of each, to no gain.
# Other builds keep their own level: GCC 12 crashes on this file at -O2 with the sanitizers.
set_source_files_properties(csrc/cpu/kernels/spmv_block.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<AND:$<CONFIG:Release>,$<NOT:$<BOOL:$<TARGET_PROPERTY:IS_UNOPTIMISED>>>>:-O2>")

if(EXISTS /proc/cpuinfo)
  file(STRINGS /proc/cpuinfo PROCESSOR_FEATURES REGEX "^flags" LIMIT_COUNT 1)
endif()

# Oldest first. Of an inline function that several of these compile, the linker keeps the first copy, and
# that must be one that every caller's processor can run.
add_instruction_set(generic OPTIONS -O2 -ftree-vectorize)  # It is seldom chosen, and compiles much sooner so.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 FEATURES avx2 fma f16c)
  add_instruction_set(avx512 FEATURES avx512f avx512dq avx512vl avx512bw fma OPTIONS -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()

# For `make demo` with no GPU. It shares every object but the bindings with the whole module.
add_module(_minimal)
set_target_properties(_minimal bindings_minimal PROPERTIES EXCLUDE_FROM_ALL ON LIBRARY_OUTPUT_DIRECTORY minimal)
target_compile_options(bindings_minimal PRIVATE -O1)  # It takes half the time.
target_link_libraries(_minimal PRIVATE ${BEST_KERNELS})
