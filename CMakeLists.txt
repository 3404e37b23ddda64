cmake_minimum_required(VERSION 3.25)
project(gradparity VERSION 0.1.0 LANGUAGES CXX)

option(GRADPARITY_ENGINE "Build the sharding engine, which needs LibTorch and MPI" ON)
option(GRADPARITY_TESTS "Build the tests, where Catch2 is found" ${PROJECT_IS_TOP_LEVEL})
set(GRADPARITY_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

include(cmake/targets.cmake)
include(third_party/dependencies.cmake)

foreach(folder core scenario capture compare diagnose report comm cli)
  if(EXISTS ${PROJECT_SOURCE_DIR}/harness/${folder}/CMakeLists.txt)
    add_subdirectory(harness/${folder})
  endif()
endforeach()

if(GRADPARITY_TESTS AND Catch2_FOUND)
  enable_testing()
  add_subdirectory(tests)
endif()
