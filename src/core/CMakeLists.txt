onepass_add_unit(cache_folder.cpp os.cpp validate.cpp validate_backward.cpp validate_batch.cpp
  validate_cache.cpp validate_merge.cpp validate_pattern.cpp validate_variants.cpp)
target_link_libraries(onepass PRIVATE ${CMAKE_DL_LIBS})
