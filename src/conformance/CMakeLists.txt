set(tables backward_cases.cpp extreme_cases.cpp feature_cases.cpp random_cases.cpp shape_cases.cpp)
target_sources(onepass PRIVATE compare.cpp fixture.cpp suite.cpp ${tables})
target_sources(onepass PRIVATE backward_fixture.cpp compare_gradients.cpp)
# The tables are built once, and optimising them would only slow the install.
set_source_files_properties(${tables} TARGET_DIRECTORY onepass PROPERTIES COMPILE_OPTIONS -O0)
