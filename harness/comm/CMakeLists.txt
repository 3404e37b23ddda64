if(NOT GRADPARITY_ENGINE)
  return()
endif()

gradparity_library(comm
  SOURCES communicator.cpp history.cpp memory.cpp reduce.cpp referee.cpp threads.cpp transfers.cpp watchdog.cpp
  LINK gradparity::core)
# GCC vectorises these loops only at -O3.
set_source_files_properties(reduce.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

if(NOT GRADPARITY_MPI)
  target_sources(gradparity_comm PRIVATE mpi/absent.cpp)
  return()
endif()

target_sources(gradparity_comm PRIVATE mpi/backend.cpp mpi/collectives.cpp mpi/job.cpp mpi/link.cpp mpi/native.cpp
               mpi/start.cpp mpi/watcher.cpp nccl/collectives.cpp nccl/loader.cpp)
target_link_libraries(gradparity_comm PUBLIC ${CMAKE_DL_LIBS} $<LINK_ONLY:MPI::MPI_CXX>)
# MPI's compiler flags, -pthread among them, would not fit the shared precompiled header.
target_include_directories(gradparity_comm SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
target_compile_definitions(gradparity_comm PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS})
set_source_files_properties(nccl/loader.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_DEFINITIONS
  "GRADPARITY_LIBDIR=\"${CMAKE_INSTALL_LIBDIR}\";GRADPARITY_FULL_LIBDIR=\"${CMAKE_INSTALL_FULL_LIBDIR}\"")

include(${PROJECT_SOURCE_DIR}/third_party/nccl.cmake)
if(TARGET gradparity_vendor_nccl)
  add_library(gradparity_nccl MODULE nccl/plugin.cpp)
  target_link_libraries(gradparity_nccl PRIVATE gradparity::core gradparity_vendor_nccl)
  set_target_properties(gradparity_nccl PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  add_dependencies(gradparity_comm gradparity_nccl)
  install(TARGETS gradparity_nccl LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
