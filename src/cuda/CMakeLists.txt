# The CUDA back end needs only NVIDIA's headers to build. It opens the libraries at run time.

function(onepass_require_cuda_12 accepted folder)
  file(STRINGS "${folder}/cuda.h" line REGEX "^#define CUDA_VERSION ")
  string(REGEX MATCH "[0-9]+" version "${line}")
  if(NOT version GREATER_EQUAL 12000)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

# scikit-build-core puts site-packages, and so NVIDIA's wheels, on CMAKE_PREFIX_PATH. The results
# are not cached, because pip deletes that folder after each build.
set(places
  HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH
  PATHS /usr/local/cuda
  PATH_SUFFIXES include nvidia/cu13/include nvidia/cuda_runtime/include nvidia/cuda_nvrtc/include)
find_path(driver_headers cuda.h ${places} VALIDATOR onepass_require_cuda_12 NO_CACHE)
find_path(nvrtc_headers nvrtc.h ${places} NO_CACHE)

if(NOT LINUX OR NOT driver_headers OR NOT nvrtc_headers)
  message(STATUS "onepass: no CUDA back end, which needs Linux, cuda.h (12.0 or later) and nvrtc.h")
  target_sources(onepass PRIVATE absent/backend.cpp)
  return()
endif()
message(STATUS "onepass: CUDA headers in ${driver_headers}")
set(ONEPASS_CUDA_HEADERS ${driver_headers} ${nvrtc_headers} PARENT_SCOPE)

include(embed_headers.cmake)
file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS kernels/*.cuh)
file(GLOB portable_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/core/portable/*.hpp)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cpp)
onepass_embed_headers(${embedded}
  ${kernel_headers} ${portable_headers} ${PROJECT_SOURCE_DIR}/include/onepass/dtype.hpp)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
onepass_add_unit(${sources})
target_sources(onepass PRIVATE ${embedded})
target_include_directories(onepass SYSTEM PRIVATE ${driver_headers} ${nvrtc_headers})
