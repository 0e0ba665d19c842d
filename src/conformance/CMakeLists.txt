set(tables backward_cases.cpp block_cases.cpp cache_cases.cpp eight_bit_cases.cpp extreme_cases.cpp
  feature_cases.cpp plan_cases.cpp random_cases.cpp serving_cases.cpp shape_cases.cpp variant_cases.cpp)
target_sources(onepass PRIVATE compare.cpp compare_gradients.cpp fixture.cpp fixture_backward.cpp
  fixture_cache.cpp fixture_variant.cpp patterns.cpp suite.cpp ${tables})
# The tables are built once, and optimising them would only slow the install.
set_source_files_properties(${tables} TARGET_DIRECTORY onepass PROPERTIES COMPILE_OPTIONS -O0)
