gradparity_library(run
  SOURCES baselines.cpp bench.cpp bisect_command.cpp engine.cpp faults_command.cpp footprint.cpp generator.cpp inputs.cpp
          keeping.cpp machine.cpp outcome.cpp recording.cpp run_command.cpp selftest_command.cpp session.cpp
          sharded_run.cpp shelf.cpp
  LINK gradparity::bisect gradparity::faults gradparity::cli
  PCH reference)
add_library(gradparity::engine ALIAS gradparity_run)
set_target_properties(gradparity_run PROPERTIES EXPORT_NAME engine)

function(gradparity_engine_program name)
  add_executable(${name} ${ARGN})
  gradparity_link_optimised_first(${name})
  target_link_libraries(${name} PRIVATE gradparity::engine)
  target_compile_definitions(${name} PRIVATE $<$<BOOL:${GRADPARITY_SANITIZE}>:GRADPARITY_SANITIZED>)
  add_dependencies(programs ${name})
  set_property(GLOBAL APPEND PROPERTY GRADPARITY_ENGINE_PROGRAMS ${name})
endfunction()

gradparity_engine_program(gradparity-engine main.cpp)
if(GRADPARITY_MPI)
  # The stub defines all that the engine asks of MPI, so the linker takes none of its objects, and none of its libraries.
  gradparity_engine_program(gradparity-engine-threads main.cpp ../comm/mpi/absent.cpp)
  target_link_options(gradparity-engine-threads PRIVATE LINKER:--as-needed)
endif()
