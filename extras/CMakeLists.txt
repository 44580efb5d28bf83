# The full library: the core, and the models, text processing, reports and training utilities that build on it.
find_package(CairnText MODULE REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

cairn_glob_sources(sources)
add_library(cairn ${sources})
add_library(Cairn::cairn ALIAS cairn)
cairn_configure_library(cairn ${extras_include_directory})
target_link_libraries(cairn PUBLIC cairn_core PRIVATE OpenMP::OpenMP_CXX CairnText::pcre2 CairnText::utf8proc)
target_precompile_headers(cairn PRIVATE <fmt/core.h> <nlohmann/json.hpp> <algorithm> <any> <chrono> <cmath> <filesystem>
  <functional> <map> <memory> <mutex> <optional> <ranges> <set> <span> <unordered_map> <variant>)
