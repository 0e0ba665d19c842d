# In CI, a test that lacks its tools fails instead of being skipped.
function(onepass_skip name why)
  if(DEFINED ENV{CI})
    message(SEND_ERROR "${why}")
  endif()
  message(WARNING "${why}")
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "Skipped: ${why}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
endfunction()

if(NOT TARGET onepass_shaders)
  onepass_skip(Vulkan.NeedsGlslc "The Vulkan tests need glslc and Vulkan's headers: install the \
Vulkan SDK, or micromamba so that `make test` can fetch them")
  return()
endif()

add_executable(vulkan_tests conformance_test.cpp device_test.cpp tiling_test.cpp)
target_include_directories(vulkan_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(vulkan_tests SYSTEM PRIVATE ${ONEPASS_VULKAN_HEADERS})
target_link_libraries(vulkan_tests PRIVATE onepass feature_table system_calls GTest::gmock_main)
target_compile_options(vulkan_tests PRIVATE -O0)

# Further arguments are the test's environment. The validation layers print what they find.
function(onepass_add_vulkan_test name filter)
  add_test(NAME Vulkan.${name} COMMAND vulkan_tests --gtest_filter=${filter})
  set(cache ${CMAKE_CURRENT_BINARY_DIR}/cache)
  set_tests_properties(Vulkan.${name} PROPERTIES
    ENVIRONMENT "ONEPASS_CACHE_DIR=${cache};MESA_SHADER_CACHE_DIR=${cache};${ARGN}"
    FAIL_REGULAR_EXPRESSION "Validation (Error|Warning)" COST 100)
endfunction()

onepass_add_vulkan_test(Tilings Tilings.*)
# This runs the whole suite, on the machine's own drivers.
onepass_add_vulkan_test(EveryGpu EveryGpu.*)
set_tests_properties(Vulkan.EveryGpu PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED")

# The drivers below are those of Linux.
if(NOT LINUX)
  return()
endif()

cmake_path(GET ONEPASS_VULKAN_HEADERS PARENT_PATH sdk)
set(places HINTS ${sdk}/share/vulkan PATHS /usr/share/vulkan PATH_SUFFIXES icd.d explicit_layer.d)
find_file(ONEPASS_LAVAPIPE NAMES lvp_icd.${CMAKE_SYSTEM_PROCESSOR}.json ${places})
find_file(ONEPASS_VALIDATION_LAYER VkLayer_khronos_validation.json ${places})
if(ONEPASS_LAVAPIPE AND ONEPASS_VALIDATION_LAYER)
  cmake_path(GET ONEPASS_VALIDATION_LAYER PARENT_PATH layers)
  set(lavapipe LD_LIBRARY_PATH=${sdk}/lib VK_DRIVER_FILES=${ONEPASS_LAVAPIPE}
    VK_ADD_LAYER_PATH=${layers} VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation)
  set(usual ${lavapipe} LP_NATIVE_VECTOR_WIDTH=256)
  onepass_add_vulkan_test(Devices Devices.* ${usual})
  onepass_add_vulkan_test(SubgroupsOf8 Lavapipe.*Plain* ${usual})
  onepass_add_vulkan_test(Matrices Lavapipe.*Matrices* ${usual})
  onepass_add_vulkan_test(SubgroupsOf4 Lavapipe.*Sample* ${lavapipe} LP_NATIVE_VECTOR_WIDTH=128)
  onepass_add_vulkan_test(SubgroupsOf16 Lavapipe.*Sample*:Lavapipe.*Type
    ${lavapipe} LP_NATIVE_VECTOR_WIDTH=512)
else()
  onepass_skip(Vulkan.NeedsLavapipe "The Vulkan tests need lavapipe and the validation layers")
endif()

# ONEPASS_RADV is a folder into which Debian's packages of Mesa 25.0 were unpacked.
set(radv $ENV{ONEPASS_RADV}/usr)
if(DEFINED ENV{ONEPASS_RADV} AND EXISTS ${radv}/share/vulkan/icd.d/radeon_icd.json)
  foreach(family navi21 navi31)
    onepass_add_vulkan_test(Radv.${family} Radv.* RADV_FORCE_FAMILY=${family}
      LD_LIBRARY_PATH=${radv}/lib/${CMAKE_LIBRARY_ARCHITECTURE}
      VK_DRIVER_FILES=${radv}/share/vulkan/icd.d/radeon_icd.json)
  endforeach()
else()
  onepass_skip(Vulkan.NeedsRadv "The check for spills on AMD needs ONEPASS_RADV, as .ci/run sets it")
endif()
