# Installs the libraries, their public headers and the package files. cairn_install adds the programs.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Cairn)

# Dependencies from conda or a toolkit are often outside the loader's path, and so may the library be.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
if(BUILD_SHARED_LIBS)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  list(APPEND CMAKE_INSTALL_RPATH $ORIGIN/${bin_to_lib})
endif()

# Each library has an export file of its own, so that a user of the core needs none of the extras' dependencies.
set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
set(public_headers FILES_MATCHING PATTERN "*.h" PATTERN detail EXCLUDE)
install(TARGETS cairn_core EXPORT CairnCoreTargets INCLUDES DESTINATION ${include_dir})
install(EXPORT CairnCoreTargets NAMESPACE Cairn:: DESTINATION ${config_dir})
install(DIRECTORY cairn DESTINATION ${include_dir} ${public_headers}
        PATTERN cpu EXCLUDE PATTERN gpu EXCLUDE PATTERN cuda EXCLUDE PATTERN cairn.h EXCLUDE)
get_property(levels TARGET cairn_core PROPERTY CAIRN_LEVELS)
foreach(level ${levels})
  install(TARGETS cairn_core_${level} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/glibc-hwcaps/${level} NAMELINK_SKIP)
endforeach()

if(CAIRN_EXTRAS)
  set_property(TARGET cairn APPEND PROPERTY INSTALL_RPATH $ORIGIN)  # The core is in the same directory.
  install(TARGETS cairn EXPORT CairnExtrasTargets INCLUDES DESTINATION ${include_dir})
  install(EXPORT CairnExtrasTargets NAMESPACE Cairn:: DESTINATION ${config_dir})
  install(DIRECTORY extras DESTINATION ${include_dir}/cairn ${public_headers})
  install(FILES cairn/cairn.h DESTINATION ${include_dir}/cairn)
  install(FILES cmake/FindCairnText.cmake DESTINATION ${config_dir})
endif()

set(doc_dir ${CMAKE_INSTALL_DATAROOTDIR}/doc/cairn)
install(FILES LICENSE RENAME copyright DESTINATION ${doc_dir})
install(FILES README.md CHANGELOG.md CONTRIBUTING.md DESTINATION ${doc_dir})
install(DIRECTORY docs DESTINATION ${doc_dir} PATTERN doxygen.sed EXCLUDE)

get_target_property(CAIRN_HAS_ONEDNN cairn_core CAIRN_HAS_ONEDNN)
configure_file(cmake/CairnConfig.cmake.in CairnConfig.cmake @ONLY)
write_basic_package_version_file(CairnConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/CairnConfig.cmake ${PROJECT_BINARY_DIR}/CairnConfigVersion.cmake
              cmake/FindOneDNN.cmake cmake/FindCUDNN.cmake DESTINATION ${config_dir})
