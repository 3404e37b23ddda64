# One Catch2 program per folder, as in harness/. CTest runs each whole, since starting LibTorch takes a second.

# gradparity_test(NAME SOURCES ... LINK ...)
function(gradparity_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  add_executable(test_${name} ${arg_SOURCES})
  target_link_libraries(test_${name} PRIVATE ${arg_LINK} Catch2::Catch2WithMain)
  target_compile_definitions(test_${name} PRIVATE GRADPARITY_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  # Tests spend their time in the libraries, so optimising them would only slow the build.
  target_compile_options(test_${name} PRIVATE -O0)
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

# gradparity_mpi_test(NAME PROCESSES COMMAND...)
function(gradparity_mpi_test name processes)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${processes} ${ARGN})
  set(environment PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_rmaps_base_oversubscribe=1
                  OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm)
  execute_process(COMMAND id -u OUTPUT_VARIABLE user OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(user STREQUAL "0")
    list(APPEND environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)
  endif()
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 ENVIRONMENT "${environment}")
endfunction()

set(folders core scenario capture noise compare diagnose report bisect launch)
if(GRADPARITY_ENGINE)
  list(APPEND folders comm reference parallel run)
endif()
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()

if(GRADPARITY_SANITIZE MATCHES fuzzer)
  add_subdirectory(fuzz)
endif()
