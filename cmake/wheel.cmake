# The Python wheel's build: the judge alone, on a machine that may have nothing but a compiler.

# Installs from conda-forge the libraries that CMake does not find, at the versions that the manifest pins.
function(gradparity_fetch_missing)
  set(packages nlohmann_json fmt CLI11 hwy libuv utfcpp Taskflow)
  set(least_versions 3.11 9 2.3 1.1 1.41)  # any version of the rest will do
  set(conda_names nlohmann_json fmt cli11 libhwy libuv utfcpp taskflow)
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

# Adds the folders' sources to the program, with these options. They are compiled in a few groups, so that the templates
# which they share are made once for each group. A source that keeps out of the precompiled header stays by itself.
function(gradparity_add_in_groups name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;SOURCES;OPTIONS")
  set(engine_only "/harness/bisect/(ingredients|scenario_search|sizes)\\.cpp$")
  set(together ${arg_SOURCES})
  set(apart)
  foreach(library IN LISTS arg_FOLDERS)
    set(library gradparity_${library})
    get_target_property(folder ${library} SOURCE_DIR)
    get_target_property(sources ${library} SOURCES)
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
      get_source_file_property(alone ${source} TARGET_DIRECTORY ${library} SKIP_PRECOMPILE_HEADERS)
      if(alone)
        list(APPEND apart ${source})
      elseif(NOT source MATCHES ${engine_only})
        list(APPEND together ${source})
      endif()
    endforeach()
    target_include_directories(gradparity PRIVATE $<TARGET_PROPERTY:${library},INCLUDE_DIRECTORIES>)
  endforeach()
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/unity.py ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/${name}
            ${together}
    OUTPUT_VARIABLE groups COMMAND_ERROR_IS_FATAL ANY)
  target_sources(gradparity PRIVATE ${groups} ${apart})
  set_property(SOURCE ${apart} TARGET_DIRECTORY gradparity PROPERTY SKIP_PRECOMPILE_HEADERS ON)
  set_property(SOURCE ${groups} ${apart} TARGET_DIRECTORY gradparity PROPERTY COMPILE_OPTIONS ${arg_OPTIONS})
endfunction()

# Whoever installs the package waits for this build, so it makes the program from the libraries' sources directly, and
# optimises fully only what reads and compares tensors. That comes first, as the linker keeps a template's first copy.
function(gradparity_shorten_build fmt)
  set_target_properties(gradparity PROPERTIES SOURCES "" LINK_LIBRARIES "")
  gradparity_add_in_groups(hot FOLDERS core capture compare isolation OPTIONS -O2)
  gradparity_add_in_groups(cold FOLDERS noise diagnose report bisect launch OPTIONS -Og)
  # The commands keep to themselves, so that no other group parses CLI11. Here no precompiled header holds it.
  set(cli ${PROJECT_SOURCE_DIR}/harness/cli)
  set_property(SOURCE ${cli}/cli11.cpp TARGET_DIRECTORY gradparity PROPERTY SKIP_PRECOMPILE_HEADERS OFF)
  gradparity_add_in_groups(cli FOLDERS cli SOURCES ${cli}/light.cpp OPTIONS -Og)
  target_link_libraries(gradparity PRIVATE nlohmann_json::nlohmann_json ${fmt} CLI11::CLI11 hwy::hwy libuv::libuv
                                           Threads::Threads)
  # Ninja starts two more compilers than there are cores, which only costs time and memory here.
  include(ProcessorCount)
  ProcessorCount(cores)
  if(cores)
    set_property(GLOBAL APPEND PROPERTY JOB_POOLS cores=${cores})
    set_target_properties(gradparity PROPERTIES JOB_POOL_COMPILE cores)
  endif()
  # Warnings and the checks of format strings are for whoever changes the code.
  target_compile_options(gradparity PRIVATE -w -DFMT_USE_CONSTEVAL=0)
  set(shared ${PROJECT_SOURCE_DIR}/harness/core/precompiled.h)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    target_precompile_headers(gradparity PRIVATE ${shared})
    target_compile_options(gradparity PRIVATE --param=ggc-min-heapsize=524288)  # KiB before GCC collects garbage
  else()
    # Clang may refuse a header that was precompiled at another level of optimisation.
    target_compile_options(gradparity PRIVATE -include${shared})
  endif()
endfunction()

# At run time the program needs nothing but the system's C++ library and what lies beside it.
function(gradparity_bundle)
  set_target_properties(gradparity PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS gradparity RUNTIME DESTINATION gradparity/bin COMPONENT wheel)
  get_property(modules GLOBAL PROPERTY GRADPARITY_MODULES)
  install(TARGETS ${modules} LIBRARY DESTINATION gradparity/bin COMPONENT wheel)
  gradparity_choose_fmt(fmt)
  gradparity_shorten_build(${fmt})
  foreach(library ${fmt} hwy::hwy libuv::libuv)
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
