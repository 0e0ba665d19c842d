set(kernels baseline.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernels avx2.cpp avx512.cpp avx512_bf16.cpp)
  if(LINUX)
    list(APPEND kernels amx.cpp)
  endif()
endif()
onepass_add_unit(backend.cpp backward.cpp cache.cpp instruction_sets.cpp patterns.cpp splits.cpp)
target_sources(onepass PRIVATE ${kernels})
set(options -ffp-contract=fast -fno-trapping-math)
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # On Windows GCC aligns the stack to only 16 bytes, yet spills wider registers with moves that
  # fault unless they are aligned (its bug 54412). The assembler swaps those for moves that do not.
  list(APPEND options -Wa,-muse-unaligned-vector-move)
endif()
set_source_files_properties(${kernels} TARGET_DIRECTORY onepass
  PROPERTIES COMPILE_OPTIONS "${options}")

# PyTorch's wheels load GCC's OpenMP under its usual name, so linked dynamically there is one pool
# of threads for both.
find_package(OpenMP COMPONENTS CXX GLOBAL)
if(NOT OpenMP_CXX_FOUND)
  message(FATAL_ERROR "onepass needs OpenMP. GCC has it, and Clang needs libomp (libomp-dev on "
    "Debian and Ubuntu).")
endif()
target_link_libraries(onepass PRIVATE OpenMP::OpenMP_CXX)
