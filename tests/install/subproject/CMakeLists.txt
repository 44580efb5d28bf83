# A user's project, which builds Cairn from the git URL in CAIRN_URL.
cmake_minimum_required(VERSION 3.22)
project(Train LANGUAGES CXX)

include(FetchContent)
FetchContent_Declare(Cairn GIT_REPOSITORY ${CAIRN_URL} GIT_TAG origin/HEAD)
FetchContent_MakeAvailable(Cairn)
add_executable(train ../train.cpp)
target_link_libraries(train PRIVATE Cairn::cairn)
