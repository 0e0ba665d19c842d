# Builds the C and C++ examples against an installed onepass:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build/examples
cmake_minimum_required(VERSION 3.25)
project(onepass_examples LANGUAGES C CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(onepass 0.1 REQUIRED)
  enable_testing()
endif()

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
foreach(source causal.cpp packed.c self_test.cpp)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE onepass::onepass)
endforeach()

add_test(NAME Example.Causal COMMAND causal)
add_test(NAME Example.Packed COMMAND packed)
set_tests_properties(Example.Causal PROPERTIES PASS_REGULAR_EXPRESSION "^0 0.5 1 1.5 \n$")
set_tests_properties(Example.Packed PROPERTIES PASS_REGULAR_EXPRESSION "^1.5 1.5 4 4 4 \n$")
