onepass_add_unit(
  attention.cpp attention_on.cpp backward.cpp c_api.cpp c_cache.cpp cache.cpp plan.cpp system.cpp)
# Apart, so that a program which never runs the conformance suite does not link it.
target_sources(onepass PRIVATE check.cpp)
