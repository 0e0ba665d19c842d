# Installs the library, its headers and the files that `find_package(onepass)` reads.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/onepass)
write_basic_package_version_file(onepass-config-version.cmake COMPATIBILITY SameMinorVersion)

# Before 1.0, a minor version may change the binary interface.
set_target_properties(onepass PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

install(TARGETS onepass EXPORT onepass-targets)
install(DIRECTORY include/onepass TYPE INCLUDE)
install(EXPORT onepass-targets NAMESPACE onepass:: DESTINATION ${package_folder})
install(FILES cmake/onepass-config.cmake ${PROJECT_BINARY_DIR}/onepass-config-version.cmake
        DESTINATION ${package_folder})
