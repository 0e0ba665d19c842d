target_sources(onepass PRIVATE attention.cpp c_api.cpp check.cpp plan.cpp system.cpp)
