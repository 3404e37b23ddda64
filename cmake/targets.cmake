# Compiler settings, and the function that makes a folder a target.

include(GNUInstallDirs)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# Options are structs filled by field name, so most fields are left to their defaults on purpose.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  add_compile_options("SHELL:-Xclang -fno-pch-timestamp")
  include(CheckLinkerFlag)
  check_linker_flag(CXX -fuse-ld=lld GRADPARITY_HAS_LLD)
  if(GRADPARITY_HAS_LLD)
    add_link_options(-fuse-ld=lld)
  endif()
endif()
if(GRADPARITY_SANITIZE)
  add_compile_options(-fsanitize=${GRADPARITY_SANITIZE} -fno-sanitize-recover=all -gline-tables-only)
  add_link_options(-fsanitize=${GRADPARITY_SANITIZE})
endif()

# Everything that `scripts/gradparity` needs; the tests are not among it.
add_custom_target(programs)

# gradparity_library(NAME SOURCES ... [LINK ...] [PCH TARGET])
# Makes gradparity::NAME. It shares the precompiled header of TARGET, by default core's.
function(gradparity_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PCH" "SOURCES;LINK")
  set(target gradparity_${name})
  add_library(${target} STATIC ${arg_SOURCES})
  add_library(gradparity::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  set_property(GLOBAL APPEND PROPERTY GRADPARITY_LIBRARIES ${target})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/gradparity>)
  target_link_libraries(${target} PUBLIC ${arg_LINK})
  if(NOT arg_PCH)
    set(arg_PCH core)
  endif()
  if(arg_PCH STREQUAL name)
    target_precompile_headers(${target} PRIVATE precompiled.h)
  elseif(NOT arg_PCH STREQUAL "none")
    target_precompile_headers(${target} REUSE_FROM gradparity_${arg_PCH})
  endif()
endfunction()

# gradparity_module(NAME SOURCES...)
# Makes NAME.so, which lies beside the program and is loaded into a user's job.
function(gradparity_module name)
  add_library(${name} MODULE ${ARGN})
  set_property(GLOBAL APPEND PROPERTY GRADPARITY_MODULES ${name})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_options(${name} PRIVATE LINKER:--as-needed)
  set_target_properties(${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endfunction()

# The linker keeps the first copy of a template that it meets, and the command line's code is not optimised. Its maps and
# strings would halve the speed of reading a capture's header, so a program lists those objects first.
function(gradparity_link_optimised_first program)
  target_sources(${program} PRIVATE $<TARGET_OBJECTS:gradparity_core> $<TARGET_OBJECTS:gradparity_capture>)
endfunction()
