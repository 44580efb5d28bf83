# What a reader is told to try: the code, links and commands in the docs, and the programs in examples.
find_program(AWK awk REQUIRED)
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set(extract ${CMAKE_CURRENT_SOURCE_DIR}/extract.awk)
add_custom_command(OUTPUT programs.cpp fragments.cpp DEPENDS ${extract} ${pages} VERBATIM
  COMMAND ${AWK} -f ${extract} ${pages} COMMENT "Extracting the code blocks of the docs")
set(code ${CMAKE_CURRENT_BINARY_DIR}/programs.cpp ${CMAKE_CURRENT_BINARY_DIR}/fragments.cpp)
set_source_files_properties(${code} PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-Wno-unused;-Wno-unused-parameter;-Wno-unused-variable")

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(test-docs ${sources} ../programs/program.cpp ${code})
target_link_libraries(test-docs PRIVATE cairn_test_support cairn_sim)
target_precompile_headers(test-docs REUSE_FROM cairn_test_support)
set_target_properties(test-docs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

set(filter *)
if(CAIRN_SANITIZE)  # These take long there, and reach no other code than the rest.
  set(filter -*README*:*.*Learns*)
endif()
set(environment CAIRN_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
if(CAIRN_HAS_MPI)
  list(APPEND environment MPIEXEC=${MPIEXEC_EXECUTABLE})
  add_test(NAME dist-learn COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/../dist/run 2 $<TARGET_FILE:test-docs> --gtest_brief=1
    --gtest_filter=NewModels.*Shard*)
  set_tests_properties(dist-learn PROPERTIES TIMEOUT 300 ENVIRONMENT "${environment}")
endif()
add_test(NAME docs COMMAND test-docs --gtest_brief=1 --gtest_filter=${filter})
add_test(NAME learn-on-host-kernels COMMAND test-docs --gtest_brief=1 --gtest_filter=NewModels.*)
set_tests_properties(docs PROPERTIES ENVIRONMENT "${environment}")
set_tests_properties(learn-on-host-kernels PROPERTIES ENVIRONMENT CAIRN_TEST_DEVICE=sim:1)
