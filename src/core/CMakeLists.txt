target_sources(onepass PRIVATE validate.cpp validate_batch.cpp validate_cache.cpp validate_merge.cpp)
target_sources(onepass PRIVATE cache_folder.cpp os.cpp)
target_link_libraries(onepass PRIVATE ${CMAKE_DL_LIBS})
target_sources(onepass PRIVATE validate_backward.cpp validate_pattern.cpp validate_variants.cpp)
