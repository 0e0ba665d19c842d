find_package(Python 3.10 REQUIRED COMPONENTS Interpreter
             OPTIONAL_COMPONENTS Development.Module Development.SABIModule)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR "onepass needs the headers of ${Python_EXECUTABLE} (python3-dev on Debian "
    "and Ubuntu, python3-devel on Fedora).")
endif()
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# These also reach the target that nanobind makes for its own library.
set(CMAKE_UNITY_BUILD ${ONEPASS_UNITY_BUILD})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# NOMINSIZE: these bindings are on the path of every call, so they are built for speed.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
                    bindings/attention.cpp bindings/cache.cpp bindings/framework.cpp
                    bindings/module.cpp bindings/variant.cpp)
target_link_libraries(_native PRIVATE onepass::onepass)
install(TARGETS _native LIBRARY DESTINATION onepass COMPONENT python EXCLUDE_FROM_ALL)
