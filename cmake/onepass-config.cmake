include(CMakeFindDependencyMacro)

# A program in C needs the C++ linker too, for the library's runtime.
enable_language(CXX)
find_dependency(Threads)
find_dependency(OpenMP COMPONENTS CXX)

include(${CMAKE_CURRENT_LIST_DIR}/onepass-targets.cmake)
