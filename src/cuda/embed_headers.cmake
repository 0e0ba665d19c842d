# Writes `output`, the C++ file that defines what embedded_headers.hpp declares for the headers
# that follow it. A change to any of them makes the build run this again.
function(onepass_embed_headers output)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})

  set(headers "")
  foreach(path IN LISTS ARGN)
    file(RELATIVE_PATH relative_path ${PROJECT_SOURCE_DIR} ${path})
    string(REGEX MATCH "/(.*)" _ ${relative_path})  # The include name drops src/ or include/.
    file(READ ${path} text)
    string(APPEND headers "{\"${CMAKE_MATCH_1}\", R\"embedded(${text})embedded\"},\n")
  endforeach()
  string(SHA256 digest "${headers}")

  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/embedded_headers.cpp.in ${output} @ONLY)
endfunction()
