cmake_minimum_required(VERSION 3.25)
project(onepass VERSION 0.1.0 DESCRIPTION "Exact attention" LANGUAGES C CXX)

option(ONEPASS_PYTHON "Build the Python extension" OFF)
option(ONEPASS_TESTS "Build the C and C++ tests and examples" OFF)
option(ONEPASS_UNITY_BUILD "Compile each folder's files together" ON)
set(ONEPASS_LLAMA_CPP "" CACHE PATH "The source of llama.cpp, to build the plug-in for it")

# The CPU's kernels use these compilers' vector extensions. Others fail with pages of errors.
set(oldest_GNU 12)
set(oldest_Clang 14)
set(oldest ${oldest_${CMAKE_CXX_COMPILER_ID}})
if(MSVC OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest}")
  message(FATAL_ERROR "onepass needs GCC 12 or Clang 14, or later, but ${CMAKE_CXX_COMPILER} is "
    "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Name another in the environment, as "
    "in CXX=g++-12, and delete the build folder.")
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Designated initializers leave out the fields that keep their defaults.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

include(GNUInstallDirs)
find_package(Threads REQUIRED)

# Each folder adds its own sources to this target.
add_library(onepass)
add_library(onepass::onepass ALIAS onepass)
target_compile_features(onepass PUBLIC cxx_std_20)
target_include_directories(onepass
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_compile_definitions(onepass PRIVATE ONEPASS_VERSION="${PROJECT_VERSION}")
target_link_libraries(onepass PRIVATE Threads::Threads)

# Compiled one by one, the files spend most of their time on the same headers and templates. So a
# folder's files make one unit, and the names in their unnamed namespaces must differ.
set_target_properties(onepass PROPERTIES UNITY_BUILD ${ONEPASS_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
function(onepass_add_unit)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  target_sources(onepass PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} TARGET_DIRECTORY onepass PROPERTIES UNITY_GROUP ${folder})
endfunction()

add_subdirectory(src/core)
add_subdirectory(src/cpu)
add_subdirectory(src/cuda)
add_subdirectory(src/vulkan)
add_subdirectory(src/conformance)
add_subdirectory(src/api)

if(ONEPASS_PYTHON)
  add_subdirectory(python)
else()
  # A wheel holds the extension alone, with the library linked into it.
  include(cmake/install.cmake)
endif()

if(ONEPASS_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
endif()

if(ONEPASS_LLAMA_CPP AND LINUX)
  add_subdirectory(integrations/ggml)
endif()
