onepass_add_unit(cache_folder.cpp validate.cpp validate_backward.cpp validate_batch.cpp
  validate_cache.cpp validate_merge.cpp validate_pattern.cpp validate_variants.cpp)

if(WIN32)
  # Apart, so that the macros of windows.h reach no other file.
  target_sources(onepass PRIVATE os_windows.cpp)
else()
  onepass_add_unit(os_posix.cpp)
  target_link_libraries(onepass PRIVATE ${CMAKE_DL_LIBS})
endif()
