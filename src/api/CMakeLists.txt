target_sources(onepass PRIVATE attention.cpp c_api.cpp check.cpp system.cpp)
target_sources(onepass PRIVATE backward.cpp)
