# Compiler settings for everything in this project. None of them reaches a project that uses Cairn.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options(-Wall -Wextra -Wno-psabi $<$<BOOL:${CAIRN_WERROR}>:-Werror>)

set(CAIRN_KERNEL_OPTIONS "")

# As a subproject, Cairn inherits its user's settings. Undo those that would make it wrong or slow, or stop its build.
if(NOT PROJECT_IS_TOP_LEVEL)
  set(CMAKE_UNITY_BUILD OFF)
  set(CMAKE_CXX_VISIBILITY_PRESET default)
  add_compile_options(-fno-fast-math $<$<NOT:$<BOOL:${CAIRN_WERROR}>>:-w> "$<$<CONFIG:>:-O3;-DNDEBUG>")
  set(CAIRN_KERNEL_OPTIONS -O3)  # In Debug too, where they would be too slow to train anything.
endif()

if(CAIRN_SANITIZE)
  add_compile_options(-fsanitize=${CAIRN_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${CAIRN_SANITIZE})
  # The presets build with -Og, which takes 40% less time but is too slow for kernels. The checks omitted here take the
  # address of every temporary, which drives vectors out of their registers. Accesses to tensor memory are still checked.
  set(CAIRN_NO_POINTER_CHECKS -fno-sanitize=null,alignment,object-size,pointer-overflow,vptr)
  list(PREPEND CAIRN_KERNEL_OPTIONS -O1 -fno-sanitize-address-use-after-scope ${CAIRN_NO_POINTER_CHECKS})
endif()

# Applies the settings that all of Cairn's libraries share. Their headers are included from `include_directory`.
function(cairn_configure_library target include_directory)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON DEFINE_SYMBOL ""
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} INSTALL_RPATH_USE_LINK_PATH ON)
  target_compile_features(${target} PUBLIC cxx_std_20)
  # A shared library calls its own copies of inline functions, never the unoptimised ones of a user's Debug build.
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
  if(BUILD_SHARED_LIBS)
    target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions)
  endif()
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${include_directory}>)
  if(NOT PROJECT_IS_TOP_LEVEL)  # As when installed, the user's choice of warnings does not apply to these headers.
    target_include_directories(${target} SYSTEM INTERFACE $<BUILD_INTERFACE:${include_directory}>)
  endif()
endfunction()

# Marks an executable as one of the programs that are installed.
function(cairn_install program)
  if(CAIRN_INSTALL)
    install(TARGETS ${program})
  endif()
endfunction()

# Sets `variable` to the C++ sources below the current directory.
function(cairn_glob_sources variable)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS *.cpp)
  set(${variable} ${found} PARENT_SCOPE)
endfunction()
