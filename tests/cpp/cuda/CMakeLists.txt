if(NOT ONEPASS_CUDA_HEADERS)
  return()
endif()

# NVIDIA's wheels and toolkits both keep NVRTC in lib/, beside its header's folder.
list(GET ONEPASS_CUDA_HEADERS -1 nvrtc_headers)

function(onepass_add_cuda_tests name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${name} SYSTEM PRIVATE ${ONEPASS_CUDA_HEADERS})
  target_compile_definitions(${name} PRIVATE ONEPASS_NVRTC_FOLDER="${nvrtc_headers}/../lib")
  target_link_libraries(${name} PRIVATE onepass GTest::gmock_main)
  target_compile_options(${name} PRIVATE -O0)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST)
endfunction()

onepass_add_cuda_tests(cuda_tests compiler_test.cpp disk_cache_test.cpp real_driver_test.cpp)

# It has the real driver's file name, so a program that links it finds it in the driver's place.
add_library(mock_driver SHARED mock_driver.cpp)
set_target_properties(mock_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/mock_driver)
target_include_directories(mock_driver SYSTEM PRIVATE ${ONEPASS_CUDA_HEADERS})

onepass_add_cuda_tests(cuda_mock_tests gpu_test.cpp)
target_link_libraries(cuda_mock_tests PRIVATE feature_table mock_driver)
