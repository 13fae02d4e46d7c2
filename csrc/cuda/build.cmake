# The CUDA back end. nvcc compiles only the kernels, to fatbins that the module embeds. The host code needs
# nothing of CUDA but cuda.h. setup.py gives NVCC, CUDA_INCLUDE and CUDA_VERSION.

set(LANGUAGE_FLAGS -std=c++17 -O3 --expt-relaxed-constexpr -fmad=false -I${PROJECT_SOURCE_DIR}/csrc)
# The PTX is left uncompressed so that the emulator can read it.
set(NVCC_FLAGS -fatbin --no-compress ${LANGUAGE_FLAGS})
# sm_80 code also runs on sm_86 and sm_89, and the driver compiles its PTX for cards after sm_90.
set(ANY_CARD "-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]")
set(EACH_CARD "-gencode=arch=compute_80,code=[sm_80,compute_80]" "-gencode=arch=compute_90,code=[sm_90,compute_90]")
if(IS_QUICK)
  set(ANY_CARD "-gencode=arch=compute_80,code=[sm_90,compute_80]")
endif()
set(HOPPER "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]")

function(add_image name source)
  set(path ${PROJECT_SOURCE_DIR}/csrc/cuda/kernels/${source}.cu)
  # What ptxas reports of each kernel is kept in NAME.log for the tests. Any other message is shown.
  add_custom_command(OUTPUT ${name}.fatbin DEPENDS ${path} DEPFILE ${name}.d VERBATIM
    COMMAND sh ${PROJECT_SOURCE_DIR}/build_support/keep_report.sh ${name}.log
      ${NVCC} ${NVCC_FLAGS} -Xptxas=-v ${ARGN} -MD -MF ${name}.d ${path} -o ${name}.fatbin)
  set(FATBINS ${FATBINS} ${PROJECT_BINARY_DIR}/${name}.fatbin PARENT_SCOPE)
  set(PK_IMAGES "${PK_IMAGES} IMAGE(${name})" PARENT_SCOPE)
endfunction()

foreach(variant float16 bfloat16 tf32 float32 float64 int8)
  add_image(gemm_${variant} gemm ${ANY_CARD} -DPK_VARIANT=${variant} -DPK_VARIANT_${variant})
endforeach()
add_image(gemm_float64_mma gemm ${EACH_CARD} -DPK_VARIANT_float64_mma)
foreach(variant float16 bfloat16)
  add_image(hopper_${variant} hopper ${HOPPER} -DPK_VARIANT=${variant})
endforeach()
foreach(source attention attention_backward)
  foreach(variant float16 bfloat16 float32 float64)
    add_image(${source}_${variant} ${source} ${ANY_CARD} -DPK_VARIANT_${variant})
  endforeach()
endforeach()
# The slowest come first, so that no core is left idle at the end of a build.
foreach(source direct softmax map row_norm pool spmv spmv_block thin parts copy reduce moments scan sort scatter
    spmv_gradient add_rows radix_sort stack uniform indices loop csr)
  add_image(${source} ${source} ${ANY_CARD})
endforeach()

# Staged expressions are made of this text, which is never assembled as it is.
set(library ${PROJECT_SOURCE_DIR}/csrc/cuda/kernels/opcode_library.cu)
add_custom_command(OUTPUT opcode_library.ptx DEPENDS ${library} DEPFILE opcode_library.d VERBATIM
  COMMAND ${NVCC} -ptx -rdc=true -arch=compute_80 ${LANGUAGE_FLAGS} -MD -MF opcode_library.d ${library} -o opcode_library.ptx)
set_source_files_properties(csrc/cuda/staged_map.cpp PROPERTIES OBJECT_DEPENDS ${PROJECT_BINARY_DIR}/opcode_library.ptx)

configure_file(csrc/cuda/runtime/images.cpp.in images.cpp @ONLY)
set_source_files_properties(${PROJECT_BINARY_DIR}/images.cpp PROPERTIES OBJECT_DEPENDS "${FATBINS}")

file(GLOB_RECURSE CUDA_HOST_SOURCES CONFIGURE_DEPENDS csrc/cuda/*.cpp)
file(GLOB CUDA_BINDING_SOURCES CONFIGURE_DEPENDS csrc/bindings/cuda/*.cpp)
add_library(cuda_host OBJECT ${CUDA_HOST_SOURCES})
target_precompile_headers(cuda_host PRIVATE ${COMMON_HEADERS} csrc/cuda/launches/launches.h)
target_include_directories(cuda_host SYSTEM PRIVATE ${CUDA_INCLUDE})
target_link_libraries(_native PRIVATE cuda_host)
target_sources(_native PRIVATE ${PROJECT_BINARY_DIR}/images.cpp)
target_sources(bindings_native PRIVATE ${CUDA_BINDING_SOURCES})
target_include_directories(bindings_native SYSTEM PRIVATE ${CUDA_INCLUDE})
target_compile_definitions(bindings_native PRIVATE "PK_CUDA_VERSION=\"${CUDA_VERSION}\"")
