# The Python wheel's build: the judge alone, on a machine that may have nothing but a compiler.

# Installs from conda-forge the libraries that CMake does not find, at the versions that the manifest pins.
function(gradparity_fetch_missing)
  set(packages nlohmann_json fmt CLI11 hwy utfcpp Taskflow simdjson)
  set(least_versions 3.11 9 2.3 1.1)  # any version of the rest will do
  set(conda_names nlohmann_json fmt cli11 libhwy utfcpp taskflow simdjson)
  set(missing)
  foreach(package least conda_name IN ZIP_LISTS packages least_versions conda_names)
    find_package(${package} ${least} QUIET)
    if(NOT ${package}_FOUND)
      file(STRINGS ${PROJECT_SOURCE_DIR}/third_party/conda-packages.txt spec REGEX "^${conda_name}[=<>]")
      list(APPEND missing ${spec})
      unset(${package}_INCLUDE_DIR CACHE)  # a copy that is too old must not hide the fetched one
      unset(${package}_LIBRARY CACHE)
    endif()
  endforeach()
  if(NOT missing)
    return()
  endif()

  set(folder ${PROJECT_BINARY_DIR}/fetched)
  list(JOIN missing "\n" manifest)
  list(JOIN missing ", " names)
  message(STATUS "gradparity: fetching ${names} from conda-forge")
  file(WRITE ${folder}/packages.txt "${manifest}\n")
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/third_party/install.py ${folder}/packages.txt ${folder}/prefix
            ${folder}/cache
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "gradparity: could not fetch ${names} from conda-forge. Install them with your package "
                        "manager, or add their folder to CMAKE_PREFIX_PATH.")
  endif()
  set(CMAKE_PREFIX_PATH ${CMAKE_PREFIX_PATH} ${folder}/prefix PARENT_SCOPE)
endfunction()

# A prebuilt fmt may need a newer C++ library than the compiler's. Its headers alone work too, but compile slowly.
function(gradparity_choose_fmt result)
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_LIBRARIES fmt::fmt)
  check_cxx_source_compiles("#include <fmt/format.h>\nint main() { fmt::print(\"{}\", 1.5); }" GRADPARITY_FMT_LINKS)
  if(GRADPARITY_FMT_LINKS)
    set(${result} fmt::fmt PARENT_SCOPE)
  else()
    set(${result} fmt::fmt-header-only PARENT_SCOPE)
  endif()
endfunction()

# At run time the program needs nothing but the system's C++ library and what lies beside it.
function(gradparity_bundle)
  set_target_properties(gradparity PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS gradparity RUNTIME DESTINATION gradparity/bin COMPONENT wheel)
  get_property(modules GLOBAL PROPERTY GRADPARITY_MODULES)
  install(TARGETS ${modules} LIBRARY DESTINATION gradparity/bin COMPONENT wheel)
  gradparity_choose_fmt(fmt)
  get_target_property(links gradparity_core LINK_LIBRARIES)
  list(TRANSFORM links REPLACE fmt::fmt ${fmt})
  set_target_properties(gradparity_core PROPERTIES LINK_LIBRARIES "${links}" INTERFACE_LINK_LIBRARIES "${links}")
  foreach(library ${fmt} hwy::hwy simdjson::simdjson)
    get_target_property(kind ${library} TYPE)
    if(kind STREQUAL SHARED_LIBRARY)
      # A wheel holds no links, so the file takes the name that the loader asks for.
      install(PROGRAMS $<TARGET_FILE:${library}> DESTINATION gradparity/bin
              RENAME $<TARGET_SONAME_FILE_NAME:${library}> COMPONENT wheel)
    endif()
  endforeach()
endfunction()

gradparity_fetch_missing()
cmake_language(DEFER CALL gradparity_bundle)
