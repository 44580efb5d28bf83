find_package(Eigen3 REQUIRED NO_MODULE)
find_package(fmt 8 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(xxHash MODULE REQUIRED)
if(CAIRN_ONEDNN)
  find_package(OneDNN MODULE QUIET)
endif()

cairn_glob_sources(sources)
if(NOT OneDNN_FOUND)
  message(STATUS "Cairn: building without oneDNN; large matrix products will be slower")
  list(FILTER sources EXCLUDE REGEX "/onednn\\.cpp$")
endif()
if(NOT CAIRN_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX "/tensor/cuda/cu[^/]*$")  # The others there need no CUDA header.
elseif(NOT CAIRN_HAS_CUDNN)
  list(FILTER sources EXCLUDE REGEX "/tensor/cuda/cudnn[^/]*$")
endif()
if(NOT CAIRN_HAS_NCCL)
  list(FILTER sources EXCLUDE REGEX "/dist/detail/nccl\\.cpp$")
endif()

add_library(cairn_core ${sources})
add_library(Cairn::core ALIAS cairn_core)
set_target_properties(cairn_core PROPERTIES EXPORT_NAME core CAIRN_HAS_ONEDNN "${OneDNN_FOUND}")
cairn_configure_library(cairn_core ${PROJECT_SOURCE_DIR})
target_link_libraries(cairn_core
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE $<BUILD_INTERFACE:Eigen3::Eigen> OpenMP::OpenMP_CXX Threads::Threads)
if(OneDNN_FOUND)
  message(STATUS "Cairn: using oneDNN ${OneDNN_VERSION}")
  target_link_libraries(cairn_core PRIVATE OneDNN::OneDNN)
endif()

target_precompile_headers(cairn_core PRIVATE <fmt/core.h> <algorithm> <any> <chrono> <cmath> <deque> <filesystem> <functional>
  <map> <memory> <mutex> <optional> <ranges> <set> <span> <thread> <unordered_map> <variant>)

# xxHash is compiled into tensor/io/hash.cpp, so neither programs nor the installed package link it.
target_include_directories(cairn_core SYSTEM PRIVATE ${xxHash_INCLUDE_DIR})

# Only the kernels need the instruction set. Their integers wrap, as PyTorch's do.
set(kernels ${sources})
list(FILTER kernels INCLUDE REGEX "/tensor/cpu/[^/]*$")
set(kernel_options -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math -ffp-contract=fast ${CAIRN_KERNEL_OPTIONS})
if(CAIRN_NATIVE)
  list(APPEND kernel_options -march=native)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND kernel_options -mprefer-vector-width=512)
  endif()
endif()
set_source_files_properties(${kernels} PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "${kernel_options}" COMPILE_DEFINITIONS $<$<BOOL:${OneDNN_FOUND}>:CAIRN_HAS_ONEDNN>)
# Its loops branch on each operand's dtype. A copy for each combination would be no faster.
set_property(SOURCE tensor/cpu/map.cpp APPEND PROPERTY COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-unswitch-loops>)

if(CAIRN_HAS_CUDA)
  # cuBLASLt is opened on first use, since loading it costs 200 MiB. The runtime opens the driver likewise.
  target_link_libraries(cairn_core PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  set_property(SOURCE tensor/device.cpp dist/detail/launch.cpp APPEND PROPERTY COMPILE_DEFINITIONS CAIRN_HAS_CUDA)
  get_target_property(cublaslt CUDA::cublasLt IMPORTED_LOCATION)
  set_property(SOURCE tensor/cuda/cublas.cpp APPEND PROPERTY COMPILE_DEFINITIONS "CAIRN_CUBLASLT=\"${cublaslt}\"")

  # In targets of their own, which no flag for the C++ compiler reaches.
  function(cairn_add_device_code target source architectures)
    add_library(${target} OBJECT ${source})
    set_target_properties(${target} PROPERTIES
      POSITION_INDEPENDENT_CODE ON COMPILE_OPTIONS "" CUDA_ARCHITECTURES "${architectures}")
    target_compile_options(${target} PRIVATE
      -std=c++20 --expt-relaxed-constexpr --threads=2 $<$<BOOL:${CAIRN_WERROR}>:--Werror=all-warnings>)
    target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
    target_link_libraries(${target} PRIVATE fmt::fmt)
    target_sources(cairn_core PRIVATE $<TARGET_OBJECTS:${target}>)
    set_property(TARGET cairn_core APPEND PROPERTY CAIRN_DEVICE_OBJECTS $<TARGET_OBJECTS:${target}>)
  endfunction()
  cairn_add_device_code(cairn_device_code tensor/gpu/kernels.cu "${CMAKE_CUDA_ARCHITECTURES}")
  # Hopper's tensor-core instructions need the target 90a. Later GPUs cannot run that, and get Ampere's PTX.
  set(attention_architectures ${CMAKE_CUDA_ARCHITECTURES})
  if(90 IN_LIST attention_architectures)
    list(TRANSFORM attention_architectures REPLACE "^80-real$" 80)
    if(NOT 80 IN_LIST attention_architectures)
      list(APPEND attention_architectures 80-virtual)
    endif()
  endif()
  list(TRANSFORM attention_architectures REPLACE "^90(-real)?$" 90a-real)
  cairn_add_device_code(cairn_attention_code tensor/gpu/flash/launch.cu "${attention_architectures}")
endif()
if(CAIRN_HAS_CUDNN)
  # libcudnn is a small dispatcher, which loads its other libraries on first use. The frontend only describes graphs, and
  # optimising it would take minutes.
  target_link_libraries(cairn_core PRIVATE CUDNN::cudnn)
  set_property(SOURCE tensor/cuda/cuda_backend.cpp APPEND PROPERTY COMPILE_DEFINITIONS CAIRN_HAS_CUDNN)
  set_source_files_properties(tensor/cuda/cudnn.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
    COMPILE_OPTIONS "-O0;-isystem${CUDNN_FRONTEND_INCLUDE_DIR}" COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB)
endif()
if(CAIRN_HAS_MPI)
  # Only one file sees MPI's headers and flags.
  target_link_libraries(cairn_core PRIVATE "$<BUILD_INTERFACE:${MPI_CXX_LIBRARIES}>" $<INSTALL_INTERFACE:MPI::MPI_CXX>)
  list(TRANSFORM MPI_CXX_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE mpi_includes)
  set_source_files_properties(dist/detail/messages.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
    COMPILE_OPTIONS "${mpi_includes}" COMPILE_DEFINITIONS "CAIRN_HAS_MPI;${MPI_CXX_COMPILE_DEFINITIONS}")
endif()
if(CAIRN_HAS_NCCL)
  set_property(SOURCE dist/process_group.cpp APPEND PROPERTY COMPILE_DEFINITIONS CAIRN_HAS_NCCL)
  set_source_files_properties(dist/detail/nccl.cpp PROPERTIES
    INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR} COMPILE_DEFINITIONS "CAIRN_NCCL=\"${NCCL_LIBRARY}\"")
endif()

if(BUILD_SHARED_LIBS)
  include(${PROJECT_SOURCE_DIR}/cmake/shared.cmake)
endif()
