find_package(GTest REQUIRED)

# The simulated accelerator registers itself in whatever links these objects. It is no part of the library.
add_library(cairn_sim OBJECT sim/hardware.cpp sim/host_kernels.cpp sim/sim.cpp)
target_link_libraries(cairn_sim PUBLIC cairn_core)
target_compile_options(cairn_sim PRIVATE -O1)
set_source_files_properties(sim/host_kernels.cpp PROPERTIES COMPILE_OPTIONS "${CAIRN_KERNEL_OPTIONS};-O2;-fno-math-errno")

add_library(cairn_test_support STATIC support/support.cpp)
target_link_libraries(cairn_test_support PUBLIC $<TARGET_NAME_IF_EXISTS:cairn> cairn_core GTest::gtest_main)
# Also in a core-only build, where it is empty, so that changing CAIRN_EXTRAS recompiles no test.
target_include_directories(cairn_test_support PUBLIC ${extras_include_directory})
target_compile_definitions(cairn_test_support PUBLIC CAIRN_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
# The time goes into the library, so the tests themselves are built for a quick compile.
target_compile_options(cairn_test_support PUBLIC -O0)
if(CAIRN_SANITIZE)  # In the tests' own code, these checks add 45% to the compile time. The libraries have them.
  target_compile_options(cairn_test_support PUBLIC ${CAIRN_NO_POINTER_CHECKS})
endif()
target_precompile_headers(cairn_test_support PRIVATE <gtest/gtest.h> <fmt/core.h> <filesystem> <functional> <map>)

# Sets `variable` to whether `file` includes the extras, directly or through headers of the tests.
function(check_includes_extras variable file)
  file(STRINGS ${file} includes REGEX "^#include [\"<](cairn/extras/|cairn/cairn\\.h|tests/)")
  set(result FALSE)
  foreach(line ${includes})
    if(line MATCHES "tests/([^\">]*)")
      check_includes_extras(result ${CMAKE_CURRENT_SOURCE_DIR}/${CMAKE_MATCH_1})
    else()
      set(result TRUE)
    endif()
    if(result)
      break()
    endif()
  endforeach()
  set(${variable} ${result} PARENT_SCOPE)
endfunction()

# One program per directory. A core-only build omits the files that include the extras.
set(suites tensor autograd ops nn optim checkpoint offload gpu dist soak)
if(CAIRN_EXTRAS)
  list(APPEND suites text fuzz report)
endif()
if(CAIRN_PROGRAMS)
  list(APPEND suites programs)
endif()
foreach(suite ${suites})
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  if(NOT CAIRN_EXTRAS)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
    foreach(source ${sources})
      check_includes_extras(needs_extras ${source})
      if(needs_extras)
        list(REMOVE_ITEM sources ${source})
      endif()
    endforeach()
  endif()
  if(NOT sources)
    continue()
  endif()
  add_executable(test-${suite} ${sources})
  target_link_libraries(test-${suite} PRIVATE cairn_test_support cairn_sim)
  target_precompile_headers(test-${suite} REUSE_FROM cairn_test_support)
  set_target_properties(test-${suite} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME ${suite} COMMAND test-${suite} --gtest_brief=1)
  set_tests_properties(${suite} PROPERTIES ENVIRONMENT CAIRN_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endforeach()
target_sources(test-offload PRIVATE checkpoint/oracle.cpp)
target_sources(test-gpu PRIVATE checkpoint/oracle.cpp)
set_source_files_properties(gpu/flash_emulator.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "${CAIRN_KERNEL_OPTIONS};-O1;-fno-strict-aliasing")
target_sources(test-dist PRIVATE checkpoint/oracle.cpp)
if(CAIRN_EXTRAS)
  target_compile_definitions(test-fuzz PRIVATE CAIRN_SOURCE="${PROJECT_SOURCE_DIR}")
endif()
set_source_files_properties(programs/version_test.cpp PROPERTIES
  COMPILE_DEFINITIONS CAIRN_PROJECT_VERSION="${PROJECT_VERSION}")
if(TARGET cairn-gan)
  target_compile_definitions(test-fuzz PRIVATE CAIRN_HAS_IMAGES)
  target_link_libraries(test-fuzz PRIVATE cairn_images)
  target_sources(test-programs PRIVATE programs/gan/gan_test.cpp programs/gan/image_test.cpp)
  target_link_libraries(test-programs PRIVATE cairn_images)
endif()
# The programs that get installed lack the simulator. Their test variants, such as cairn-gpt-sim, link the same objects with it.
foreach(program cairn-gpt cairn-lora cairn-gan cairn-bench)
  if(TARGET ${program})
    add_executable(${program}-sim $<TARGET_OBJECTS:${program}>)
    get_target_property(libraries ${program} LINK_LIBRARIES)
    target_link_libraries(${program}-sim PRIVATE ${libraries} cairn_sim)
    add_dependencies(test-programs ${program}-sim)
  endif()
endforeach()
set(case_ids *Case.*:*.??_*:*.???_*)  # The edge cases, which also run on other devices.
# The label `rerun` marks a run of a suite's tests on another device or number of ranks.
# The ops and the checkpoint cases again, through the GPU's kernels on the host.
add_test(NAME gpu-kernels-on-host COMMAND test-ops --gtest_brief=1
  --gtest_filter=*OpTable*:AttentionBand.*:Kernels.*-*LargeSizes*)
add_test(NAME gpu-kernels-on-host-large COMMAND test-ops --gtest_brief=1 --gtest_filter=*LargeSizes*)
add_test(NAME cases-on-host-kernels COMMAND test-checkpoint --gtest_brief=1 --gtest_filter=${case_ids}-*Million*:Budget.*)
set_tests_properties(gpu-kernels-on-host gpu-kernels-on-host-large cases-on-host-kernels PROPERTIES
  ENVIRONMENT CAIRN_TEST_DEVICE=sim:1 LABELS rerun)
if(CAIRN_SANITIZE)  # Every fourth row of the table. Adjacent rows mostly share a kernel, and all take minutes.
  set_property(TEST gpu-kernels-on-host-large APPEND PROPERTY ENVIRONMENT GTEST_TOTAL_SHARDS=4 GTEST_SHARD_INDEX=0)
endif()

# The same tests on a GPU. Without one they are skipped.
function(add_cuda_test suite filter)
  add_test(NAME cuda-${suite} COMMAND test-${suite} --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(cuda-${suite} PROPERTIES ENVIRONMENT CAIRN_TEST_DEVICE=cuda SKIP_RETURN_CODE 77)
endfunction()
add_cuda_test(ops *OpTable*:AttentionBand.*:Kernels.*:AgainstCpu.*)
add_cuda_test(gpu Accelerator.*)
add_cuda_test(checkpoint ${case_ids})
add_cuda_test(optim Optimizer.StateOn*:Clipping.No*)
add_cuda_test(offload *cuda*)
set(nn_filter Lora*:Vision.*:SpectralNorm.*)
if(CAIRN_EXTRAS)
  add_cuda_test(report ${case_ids})
  string(APPEND nn_filter :*Hub.*:Packing.*:Cache.*:Generate.*:ResNet.*)
endif()
add_cuda_test(nn ${nn_filter})

# The suite `dist` runs as one process above, and here as several. A run is a device and a number of ranks.
function(add_dist_tests filter)
  foreach(run ${ARGN})
    string(REGEX MATCH "(.*)-(.*)" run ${run})
    add_test(NAME dist-${run} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/dist/run ${CMAKE_MATCH_2} $<TARGET_FILE:test-dist>
      --gtest_brief=1 --gtest_filter=${filter})
    set_tests_properties(dist-${run} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600 LABELS rerun ENVIRONMENT
      "CAIRN_TEST_DEVICE=${CMAKE_MATCH_1};CAIRN_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};MPIEXEC=${MPIEXEC_EXECUTABLE}")
  endforeach()
endfunction()
if(CAIRN_HAS_MPI)
  add_dist_tests(* cpu-2 sim-3 cuda-2)
  if(NOT CAIRN_SANITIZE)  # The other runs change the shard sizes, and reach little other code.
    set(by_ranks *.EachStageHas*:*.RandomCollectives*:*.ManyUneven*)
    add_dist_tests(*Case.*:*.S?_*:*.O?_*:*.D?_*:*.D??_*:*.CombinesWithSharding*:${by_ranks} cpu-3 cpu-4 sim-2 sim-4)
    add_dist_tests(*.EachStageHas* cpu-8)
  endif()
  if(CAIRN_EXTRAS)
    add_test(NAME dist-soak COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/dist/run 2 $<TARGET_FILE:test-soak> --gtest_brief=1
      --gtest_filter=*/sharded)
    set_tests_properties(dist-soak PROPERTIES TIMEOUT 600 ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
  endif()
  add_test(NAME dist-launch COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/dist/launch_test.sh $<TARGET_FILE:test-dist>)
  set_tests_properties(dist-launch PROPERTIES TIMEOUT 120 ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
  if(CAIRN_PROGRAMS)
    set_property(TEST programs APPEND PROPERTY ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
  endif()
endif()

if(CAIRN_PROGRAMS)
  add_subdirectory(docs)
endif()

# The longest tests start first, so that no core is idle at the end.
foreach(name programs checkpoint ops dist-cpu-2 dist-sim-3 gpu-kernels-on-host-large)
  if(TEST ${name})
    set_tests_properties(${name} PROPERTIES COST 1000)
  endif()
endforeach()

if(CAIRN_SANITIZE)  # The remaining tests run no compiled code.
  return()
endif()
add_test(NAME scripts COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/scripts/packages_test.sh)
add_test(NAME discarded-results COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/scripts/discarded_results_test.sh ${CMAKE_CXX_COMPILER}
  "-I$<JOIN:$<TARGET_PROPERTY:cairn_test_support,INCLUDE_DIRECTORIES>,;-I>" COMMAND_EXPAND_LISTS)
add_test(NAME includes COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/scripts/includes_test.sh)
