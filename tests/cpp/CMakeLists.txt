add_subdirectory(${PROJECT_SOURCE_DIR}/examples examples)

if(NOT ONEPASS_PYTHON AND NOT CMAKE_CROSSCOMPILING)
  # The examples again, as a separate project that finds the installed package.
  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
  add_test(NAME Package.Installs
    COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_test(NAME Package.ServesAnotherProject
    COMMAND ${CMAKE_CTEST_COMMAND}
      --build-and-test ${PROJECT_SOURCE_DIR}/examples ${CMAKE_CURRENT_BINARY_DIR}/consumer
      --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
      --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
                      "-DCMAKE_EXE_LINKER_FLAGS=${CMAKE_CXX_FLAGS_${type}}"
      --test-command ${CMAKE_CTEST_COMMAND} --no-tests=error)
  set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(Package.ServesAnotherProject PROPERTIES FIXTURES_REQUIRED installed)
endif()

add_executable(sample_suite sample_suite.cpp)
target_include_directories(sample_suite PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(sample_suite PRIVATE onepass)

find_package(GTest CONFIG QUIET)
if(NOT TARGET GTest::gmock_main)
  message(WARNING "GoogleTest with GoogleMock was not found, so the C++ unit tests are skipped. "
    "The examples and the conformance suite still run. To get it, install libgmock-dev (Debian, "
    "Ubuntu), gmock-devel (Fedora) or gmock (conda-forge).")
  add_test(NAME Example.SelfTest COMMAND self_test)
  add_test(NAME UnitTests.NeedGoogleTest COMMAND ${CMAKE_COMMAND} -E echo "GoogleTest not found")
  set_tests_properties(UnitTests.NeedGoogleTest PROPERTIES SKIP_REGULAR_EXPRESSION "not found")
  return()
endif()

add_library(system_calls STATIC system_calls.cpp)
target_include_directories(system_calls INTERFACE .)

add_library(feature_table STATIC feature_table.cpp)
target_include_directories(feature_table PUBLIC . PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(feature_table
  PRIVATE ONEPASS_FEATURE_PAGE="${PROJECT_SOURCE_DIR}/docs/back-ends.md")
target_compile_options(feature_table PRIVATE -O0)
target_link_libraries(feature_table PUBLIC onepass)

include(GoogleTest)
add_executable(core_tests
  backward_test.cpp c_api_test.cpp cache_test.cpp conformance_test.cpp cpu_test.cpp
  key_planner_test.cpp os_test.cpp planner_test.cpp prefix_search_test.cpp random_test.cpp
  split_planner_test.cpp validate_test.cpp validate_variants_test.cpp variants_test.cpp)
target_include_directories(core_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(core_tests PRIVATE ONEPASS_VERSION="${PROJECT_VERSION}")
target_link_libraries(core_tests
  PRIVATE onepass feature_table system_calls OpenMP::OpenMP_CXX GTest::gmock_main)
# The work is done in the library. Optimising the tests' macros would double their build time.
target_compile_options(core_tests PRIVATE -O0)
gtest_discover_tests(core_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)

add_subdirectory(cuda)
add_subdirectory(vulkan)
