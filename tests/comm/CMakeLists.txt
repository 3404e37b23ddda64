if(NOT TARGET gradparity::comm)
  return()
endif()

gradparity_test(comm SOURCES contract.cpp failures.cpp memory.cpp LINK gradparity::comm)

# Every process must take the cases in one order.
function(comm_test_under_mpirun backend cases)
  add_test(NAME comm_${backend}
           COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 6 $<TARGET_FILE:test_comm> --order decl ${cases})
  set(environment GRADPARITY_TEST_BACKEND=${backend} PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
                  OMPI_MCA_rmaps_base_oversubscribe=1)
  execute_process(COMMAND id -u OUTPUT_VARIABLE user OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(user STREQUAL "0")
    list(APPEND environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)
  endif()
  set_tests_properties(comm_${backend} PROPERTIES TIMEOUT 600 ENVIRONMENT "${environment}")
endfunction()

comm_test_under_mpirun(mpi "[contract],[host]")

if(TARGET gradparity_nccl)
  target_sources(test_comm PRIVATE nccl.cpp vendor_double.cpp)
  target_include_directories(test_comm SYSTEM
    PRIVATE $<TARGET_PROPERTY:gradparity_vendor_nccl,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(test_comm PRIVATE MPI::MPI_CXX)
  set_target_properties(test_comm PROPERTIES ENABLE_EXPORTS ON)
  comm_test_under_mpirun(nccl "[contract],[nccl]")
endif()

add_executable(comm_job job.cpp)
target_link_libraries(comm_job PRIVATE gradparity::comm)
set_target_properties(comm_job PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
