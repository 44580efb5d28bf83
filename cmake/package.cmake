# One Debian package, with the libraries, their headers and the programs.

set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_NAME cairn)
set(CPACK_PACKAGE_CONTACT "The Cairn authors" CACHE STRING "The maintainer of the package, as Name <address>")
set(CPACK_PACKAGE_DESCRIPTION "A C++20 framework with activation checkpointing, offload, memory budgets and
sharding, and programs that train language models, LoRA adapters and GANs.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)  # Also runs ldconfig.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libfmt-dev, nlohmann-json3-dev")  # The public headers include these.
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "cmake, g++")
if(CAIRN_HAS_MPI)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS mpi-default-bin)
endif()

# Any other build would crash on another processor, or need libraries that the package does not depend on.
if(CAIRN_NATIVE OR CAIRN_HAS_CUDA OR CAIRN_SANITIZE OR NOT BUILD_SHARED_LIBS OR NOT CMAKE_SKIP_INSTALL_RPATH)
  set(CPACK_PROJECT_CONFIG_FILE ${PROJECT_BINARY_DIR}/RejectPackage.cmake)
  file(WRITE ${CPACK_PROJECT_CONFIG_FILE} [[message(FATAL_ERROR
    "This build is tied to this machine. To make a package, run scripts/package, or use the preset 'package'.")]])
endif()
include(CPack)
