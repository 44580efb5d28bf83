add_executable(cairn-bench bench.cpp finetune.cpp measurement.cpp workloads.cpp)
target_link_libraries(cairn-bench PRIVATE cairn_apps CLI11::CLI11)
cairn_install(cairn-bench)

find_package(benchmark QUIET)
if(benchmark_FOUND)
  add_executable(cairn-kernels kernels.cpp module_cases.cpp op_cases.cpp)
  target_compile_options(cairn-kernels PRIVATE -O1)  # The time goes into the library.
  target_link_libraries(cairn-kernels PRIVATE cairn benchmark::benchmark)
endif()
