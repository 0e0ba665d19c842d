target_sources(onepass PRIVATE validate.cpp)
