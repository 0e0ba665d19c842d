onepass_add_unit(compare.cpp compare_gradients.cpp fixture.cpp fixture_backward.cpp
  fixture_cache.cpp fixture_variant.cpp patterns.cpp suite.cpp)

# The tables are built once, and optimising them would only slow the install.
file(GLOB tables CONFIGURE_DEPENDS *_cases.cpp)
target_sources(onepass PRIVATE ${tables})
set_source_files_properties(${tables} TARGET_DIRECTORY onepass PROPERTIES COMPILE_OPTIONS -O0)
