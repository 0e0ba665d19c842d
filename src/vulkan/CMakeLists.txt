# The Vulkan back end needs glslc and Vulkan's headers to build. It opens the loader at run time.

# bfloat16 is the newest extension that the shaders use.
function(onepass_require_new_glslc accepted program)
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/probe.comp)
  file(WRITE ${probe} "#version 450\n#extension GL_EXT_bfloat16 : require\nvoid main() {}\n")
  execute_process(COMMAND ${program} ${probe} -o ${probe}.spv
    RESULT_VARIABLE failure OUTPUT_QUIET ERROR_QUIET)
  if(failure)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(onepass_require_new_headers accepted folder)
  file(STRINGS "${folder}/vulkan/vulkan_core.h" line REGEX "^#define VK_KHR_shader_bfloat16 ")
  if(NOT line)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_program(ONEPASS_GLSLC glslc HINTS ENV VULKAN_SDK PATH_SUFFIXES bin
  VALIDATOR onepass_require_new_glslc)
find_path(ONEPASS_VULKAN_HEADERS vulkan/vulkan_core.h HINTS ENV VULKAN_SDK ENV CONDA_PREFIX
  PATH_SUFFIXES include VALIDATOR onepass_require_new_headers)

if(NOT ONEPASS_GLSLC OR NOT ONEPASS_VULKAN_HEADERS)
  message(STATUS "onepass: no Vulkan back end, as glslc or Vulkan's headers, of 2025 or later, "
    "were not found. Set VULKAN_SDK to a folder that has them")
  target_sources(onepass PRIVATE absent/backend.cpp)
  return()
endif()
message(STATUS "onepass: Vulkan headers in ${ONEPASS_VULKAN_HEADERS}")

# Further arguments go to glslc.
function(onepass_add_shader name source)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.words)
  add_custom_command(OUTPUT ${output} DEPFILE ${output}.d DEPENDS shaders/${source} VERBATIM
    COMMAND ${ONEPASS_GLSLC} -O --target-env=vulkan1.2 -mfmt=num -MD -MF ${output}.d ${ARGN}
            ${CMAKE_CURRENT_SOURCE_DIR}/shaders/${source} -o ${output})
  target_sources(onepass_shaders PRIVATE ${output})
endfunction()

configure_file(shaders.cpp.in shaders.cpp COPYONLY)
add_library(onepass_shaders OBJECT ${CMAKE_CURRENT_BINARY_DIR}/shaders.cpp)
target_include_directories(onepass_shaders PRIVATE ..)
onepass_add_shader(plain forward.comp)
onepass_add_shader(float16_matrices forward.comp -DFLOAT16_MATRICES)
onepass_add_shader(bfloat16_matrices forward.comp -DBFLOAT16_MATRICES)
onepass_add_shader(decode decode.comp)
onepass_add_shader(merge merge.comp)
onepass_add_shader(store store.comp)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(onepass_vulkan OBJECT ${sources})
set_target_properties(onepass_vulkan PROPERTIES
  UNITY_BUILD ${ONEPASS_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(onepass_vulkan PRIVATE .. ${PROJECT_SOURCE_DIR}/include)
# The folder may hold other libraries' headers too, which only these files should see.
target_include_directories(onepass_vulkan SYSTEM PRIVATE ${ONEPASS_VULKAN_HEADERS})
target_sources(onepass PRIVATE $<TARGET_OBJECTS:onepass_vulkan> $<TARGET_OBJECTS:onepass_shaders>)
