find_package(GTest CONFIG QUIET)
if(NOT TARGET GTest::gmock_main)
  return()
endif()

# ggml is only the reference here, so it is built for a quick build and not for speed.
block()
  set(BUILD_SHARED_LIBS ON)
  set(GGML_NATIVE OFF)
  set(GGML_CCACHE OFF)
  set(GGML_CPU_REPACK OFF)
  add_compile_options(-O0 -w)
  add_subdirectory(${llama_cpp}/ggml ggml EXCLUDE_FROM_ALL SYSTEM)
endblock()

add_executable(ggml_tests plugin_test.cpp)
target_link_libraries(ggml_tests PRIVATE ggml GTest::gmock_main ${CMAKE_DL_LIBS})
target_compile_definitions(ggml_tests PRIVATE ONEPASS_PLUGIN="$<TARGET_FILE:ggml-onepass>")
add_dependencies(ggml_tests ggml-onepass)
add_test(NAME Ggml.Plugin COMMAND ggml_tests)

# This ggml claims to be another release.
add_library(other_ggml MODULE other_ggml.cpp)
add_test(NAME Ggml.RefusesAnotherRelease COMMAND ggml_tests)
set_tests_properties(Ggml.RefusesAnotherRelease PROPERTIES
  ENVIRONMENT LD_PRELOAD=$<TARGET_FILE:other_ggml>
  PASS_REGULAR_EXPRESSION "not loaded: this is ggml 0.12.0")
