# Finds the tokenizer's libraries, which distributions ship without package files, and defines CairnText::pcre2 and
# CairnText::utf8proc. On Debian and Ubuntu they are libpcre2-dev and libutf8proc-dev.

find_path(pcre2_INCLUDE_DIR pcre2.h)
find_library(pcre2_LIBRARY pcre2-8)
find_path(utf8proc_INCLUDE_DIR utf8proc.h)
find_library(utf8proc_LIBRARY utf8proc)
mark_as_advanced(pcre2_INCLUDE_DIR pcre2_LIBRARY utf8proc_INCLUDE_DIR utf8proc_LIBRARY)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CairnText
  REQUIRED_VARS pcre2_LIBRARY pcre2_INCLUDE_DIR utf8proc_LIBRARY utf8proc_INCLUDE_DIR)

foreach(library pcre2 utf8proc)
  if(CairnText_FOUND AND NOT TARGET CairnText::${library})
    add_library(CairnText::${library} UNKNOWN IMPORTED)
    set_target_properties(CairnText::${library} PROPERTIES
      IMPORTED_LOCATION "${${library}_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${${library}_INCLUDE_DIR}")
  endif()
endforeach()
