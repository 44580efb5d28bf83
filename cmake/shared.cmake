# Links a portable shared core twice more, with kernels for AVX2 and for AVX-512. From the directories named
# glibc-hwcaps, the loader selects the best variant that the processor supports. cairn/CMakeLists.txt includes this last.

if(CAIRN_NATIVE OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  return()
endif()
get_target_property(libraries cairn_core LINK_LIBRARIES)
get_property(device_objects TARGET cairn_core PROPERTY CAIRN_DEVICE_OBJECTS)
foreach(level x86-64-v3 x86-64-v4)
  set(variant cairn_core_${level})
  add_library(${variant} SHARED ${kernels} ${device_objects}
    "$<FILTER:$<TARGET_OBJECTS:cairn_core>,EXCLUDE,/tensor/cpu/[^/]*$>")
  cairn_configure_library(${variant} ${PROJECT_SOURCE_DIR})
  set_target_properties(${variant} PROPERTIES OUTPUT_NAME cairn_core
    LIBRARY_OUTPUT_DIRECTORY $<TARGET_FILE_DIR:cairn_core>/glibc-hwcaps/${level})
  target_compile_options(${variant} PRIVATE -march=${level} -mprefer-vector-width=512)
  target_link_libraries(${variant} PRIVATE ${libraries})
  set_property(TARGET cairn_core APPEND PROPERTY CAIRN_LEVELS ${level})
endforeach()
