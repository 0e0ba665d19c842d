cmake_path(ABSOLUTE_PATH ONEPASS_LLAMA_CPP BASE_DIRECTORY ${PROJECT_SOURCE_DIR}
           OUTPUT_VARIABLE llama_cpp)
if(NOT EXISTS ${llama_cpp}/ggml/include/ggml.h)
  message(FATAL_ERROR "ONEPASS_LLAMA_CPP (${llama_cpp}) must be the source folder of llama.cpp")
endif()

# These two link to no ggml: they use the one that their host has loaded.
add_library(onepass_ggml STATIC attention_node.cpp)
target_include_directories(onepass_ggml PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_include_directories(onepass_ggml SYSTEM PUBLIC ${llama_cpp}/ggml/include)
target_link_libraries(onepass_ggml PUBLIC onepass)

add_library(ggml-onepass MODULE cpu_plugin.cpp vulkan_plugin.cpp)
target_include_directories(ggml-onepass SYSTEM PRIVATE ${llama_cpp}/ggml/src)
target_link_libraries(ggml-onepass PRIVATE onepass_ggml)
# ggml keeps the plug-in's functions in its own tables, so the code must never be unloaded.
target_link_options(ggml-onepass PRIVATE LINKER:-z,nodelete LINKER:--exclude-libs,ALL)
set_target_properties(ggml-onepass PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# It needs llama.cpp to have been built, in its usual folder.
add_executable(compare_llama EXCLUDE_FROM_ALL compare_llama.cpp)
target_include_directories(compare_llama SYSTEM PRIVATE ${llama_cpp}/include ${llama_cpp}/ggml/include)
target_link_directories(compare_llama PRIVATE ${llama_cpp}/build/bin)
target_link_libraries(compare_llama PRIVATE -lllama -lggml -lggml-base)

# It is linked to the ggml that `make ggml-vulkan` has built.
add_executable(vulkan_bench EXCLUDE_FROM_ALL vulkan_bench.cpp)
target_include_directories(vulkan_bench PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(vulkan_bench SYSTEM PRIVATE ${llama_cpp}/ggml/include)
target_link_directories(vulkan_bench PRIVATE ${PROJECT_SOURCE_DIR}/build/llama.cpp/build/bin)
target_link_libraries(vulkan_bench PRIVATE -lggml -lggml-base)

if(ONEPASS_TESTS)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/ggml ${PROJECT_BINARY_DIR}/tests/ggml)
endif()
