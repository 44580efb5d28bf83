# Builds examples/ into bin/learn. Its own CMakeLists.txt is a user's project, so the in-tree settings are here.

add_subdirectory(examples)
get_directory_property(examples DIRECTORY examples BUILDSYSTEM_TARGETS)
set_target_properties(${examples} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/learn)

# Their run time is spent in the library, so they are built for a short compile time.
set_property(TARGET ${examples} APPEND PROPERTY COMPILE_OPTIONS -O0)
target_precompile_headers(first_model PRIVATE <cairn/cairn.h>)
list(REMOVE_ITEM examples first_model)
foreach(example ${examples})
  target_precompile_headers(${example} REUSE_FROM first_model)
endforeach()

# The only example that is installed.
set_target_properties(checkpoint_tour PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
cairn_install(checkpoint_tour)
