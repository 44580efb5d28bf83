# A user's project, against an installed Cairn. examples/CMakeLists.txt is one that uses the extras too.
cmake_minimum_required(VERSION 3.22)
project(Train LANGUAGES CXX)

set(COMPONENTS core CACHE STRING "The components of Cairn to require")
find_package(Cairn REQUIRED COMPONENTS ${COMPONENTS})
add_executable(train train.cpp)
target_link_libraries(train PRIVATE Cairn::core)
