# Each source file is a program. They use only the installed API, so this directory can be copied to start a project.
cmake_minimum_required(VERSION 3.22)
project(LearnCairn LANGUAGES CXX)
if(NOT TARGET Cairn::cairn)
  find_package(Cairn REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS [a-z]*.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE Cairn::cairn)
endforeach()
