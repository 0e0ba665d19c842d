target_sources(onepass PRIVATE
  attention.cpp backward.cpp c_api.cpp c_cache.cpp cache.cpp check.cpp plan.cpp system.cpp)
target_sources(onepass PRIVATE attention_on.cpp)
