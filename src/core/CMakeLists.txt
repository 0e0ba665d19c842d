target_sources(onepass PRIVATE validate.cpp validate_batch.cpp)
target_sources(onepass PRIVATE os.cpp)
target_link_libraries(onepass PRIVATE ${CMAKE_DL_LIBS})
