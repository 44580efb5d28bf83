# The default training text is this project's own docs and sources. The assembler includes it as it is, so an edit
# costs one concatenation, one tiny object and a link.
file(GLOB_RECURSE corpus_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  ${PROJECT_SOURCE_DIR}/cairn/*.h ${PROJECT_SOURCE_DIR}/cairn/*.cpp ${PROJECT_SOURCE_DIR}/docs/*.md
  ${PROJECT_SOURCE_DIR}/apps/*.h ${PROJECT_SOURCE_DIR}/apps/*.cpp
  ${PROJECT_SOURCE_DIR}/extras/*.h ${PROJECT_SOURCE_DIR}/extras/*.cpp)
list(FILTER corpus_files EXCLUDE REGEX "/\\.")  # Editors' lock files.
# In order of their names' hashes, so that the end of the text, which is held out, resembles the training part.
set(hashed_files)
foreach(name ${corpus_files})
  string(MD5 hash ${name})
  list(APPEND hashed_files ${hash}${PROJECT_SOURCE_DIR}/${name})
endforeach()
list(SORT hashed_files)
list(TRANSFORM hashed_files REPLACE "^[0-9a-f]+(.*)$" "\\1" OUTPUT_VARIABLE corpus_files)
set(corpus ${CMAKE_CURRENT_BINARY_DIR}/corpus.txt)
add_custom_command(OUTPUT ${corpus} DEPENDS ${corpus_files} COMMENT "Concatenating the default training text" VERBATIM
  COMMAND ${CMAKE_COMMAND} -E cat ${corpus_files} > corpus.txt)
set_source_files_properties(common/corpus.cpp PROPERTIES
  OBJECT_DEPENDS ${corpus} COMPILE_DEFINITIONS "CAIRN_CORPUS=\"${corpus}\"")

file(GLOB common_sources CONFIGURE_DEPENDS common/*.cpp)
add_library(cairn_apps STATIC ${common_sources})
target_link_libraries(cairn_apps PUBLIC cairn PRIVATE CLI11::CLI11)

add_executable(cairn-gpt gpt/main.cpp gpt/text.cpp)
target_link_libraries(cairn-gpt PRIVATE cairn_apps)
cairn_install(cairn-gpt)

file(GLOB lora_sources CONFIGURE_DEPENDS lora/*.cpp)
add_executable(cairn-lora ${lora_sources})
target_link_libraries(cairn-lora PRIVATE cairn_apps)
cairn_install(cairn-lora)

# Only this program reads and writes images. On Debian and Ubuntu it needs libstb-dev, libexif-dev and
# zlib1g-dev.
find_package(ZLIB)
find_path(STB_INCLUDE_DIR stb_image.h PATH_SUFFIXES stb)
find_path(EXIF_INCLUDE_DIR libexif/exif-data.h)
find_library(EXIF_LIBRARY exif)
if(ZLIB_FOUND AND STB_INCLUDE_DIR AND EXIF_INCLUDE_DIR AND EXIF_LIBRARY)
  add_library(cairn_images STATIC gan/exif.cpp gan/image.cpp gan/image_directory.cpp gan/resizer.cpp gan/stb.cpp)
  target_include_directories(cairn_images SYSTEM PUBLIC ${STB_INCLUDE_DIR} PRIVATE ${EXIF_INCLUDE_DIR})
  target_link_libraries(cairn_images PUBLIC cairn ZLIB::ZLIB PRIVATE ${EXIF_LIBRARY})
  set_source_files_properties(gan/stb.cpp PROPERTIES COMPILE_OPTIONS "-O2;-w;-fno-sanitize=undefined")
  add_executable(cairn-gan gan/main.cpp gan/sample_writer.cpp gan/image_batches.cpp)
  target_link_libraries(cairn-gan PRIVATE cairn_apps cairn_images)
  cairn_install(cairn-gan)
else()
  message(WARNING "cairn-gan is not built, since stb_image.h, libexif or zlib was not found")
endif()
