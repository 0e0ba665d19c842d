set(kernels baseline.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernels avx2.cpp avx512.cpp avx512_bf16.cpp amx.cpp)
endif()
onepass_add_unit(backend.cpp backward.cpp cache.cpp instruction_sets.cpp patterns.cpp splits.cpp)
target_sources(onepass PRIVATE ${kernels})
set_source_files_properties(${kernels} TARGET_DIRECTORY onepass
  PROPERTIES COMPILE_OPTIONS "-ffp-contract=fast;-fno-trapping-math")

# PyTorch's wheels load GCC's OpenMP under its usual name, so linked dynamically there is one pool
# of threads for both.
find_package(OpenMP REQUIRED COMPONENTS CXX GLOBAL)
target_link_libraries(onepass PRIVATE OpenMP::OpenMP_CXX)
