cmake_minimum_required(VERSION 3.25)
project(gradparity VERSION 0.1.0 LANGUAGES CXX)

option(GRADPARITY_ENGINE "Build the sharding engine, which needs LibTorch and MPI" ON)
option(GRADPARITY_TESTS "Build the tests, where Catch2 is found" ${PROJECT_IS_TOP_LEVEL})
set(GRADPARITY_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

include(cmake/targets.cmake)
if(SKBUILD)
  include(cmake/wheel.cmake)
endif()
include(third_party/dependencies.cmake)

foreach(folder core scenario capture compare diagnose report bisect cli)
  add_subdirectory(harness/${folder})
endforeach()
get_property(judge_libraries GLOBAL PROPERTY GRADPARITY_LIBRARIES)

if(GRADPARITY_ENGINE)
  add_subdirectory(harness/comm)
  include(third_party/torch.cmake)
  foreach(folder reference harness/parallel harness/faults harness/run bench)
    add_subdirectory(${folder})
  endforeach()
endif()

if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()

if(GRADPARITY_TESTS AND Catch2_FOUND)
  enable_testing()
  add_subdirectory(tests)
endif()
