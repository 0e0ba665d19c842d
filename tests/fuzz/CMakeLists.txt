# libFuzzer's targets, which `.ci/fuzz` builds and runs. Other builds only list them, for lint.
if(NOT TARGET mock_driver)
  return()
endif()

foreach(name IN ITEMS c_api_fuzzer cache_fuzzer)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer LINKER:--no-as-needed)
  target_link_libraries(${name} PRIVATE onepass mock_driver)
endforeach()
