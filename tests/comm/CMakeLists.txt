gradparity_test(comm SOURCES contract.cpp failures.cpp memory.cpp mpi.cpp unmatched.cpp
                LINK gradparity::comm MPI::MPI_CXX)

# Every process must take the cases in one order.
function(comm_test_under_mpirun backend cases)
  gradparity_mpi_test(comm_${backend} 6 $<TARGET_FILE:test_comm> --order decl ${cases})
  set_property(TEST comm_${backend} APPEND PROPERTY ENVIRONMENT GRADPARITY_TEST_BACKEND=${backend})
endfunction()

comm_test_under_mpirun(mpi "[contract],[host],[mpi]")
comm_test_under_mpirun(ordered_mpi "[contract],[host],[mpi],[ordered]")

if(TARGET gradparity_nccl)
  target_sources(test_comm PRIVATE nccl.cpp vendor_double.cpp)
  target_include_directories(test_comm SYSTEM
    PRIVATE $<TARGET_PROPERTY:gradparity_vendor_nccl,INTERFACE_INCLUDE_DIRECTORIES>)
  set_target_properties(test_comm PROPERTIES ENABLE_EXPORTS ON)
  comm_test_under_mpirun(nccl "[contract],[nccl]")
endif()

add_executable(comm_job job.cpp)
target_link_libraries(comm_job PRIVATE gradparity::comm)
set_target_properties(comm_job PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
