target_sources(onepass PRIVATE attention.cpp check.cpp system.cpp)
