gradparity_library(run
  SOURCES baselines.cpp layout_runner.cpp bisect_command.cpp engine.cpp faults_command.cpp footprint.cpp generator.cpp inputs.cpp
          capture_policy.cpp machine.cpp outcome.cpp recording.cpp run_command.cpp selftest_command.cpp reporter.cpp
          sharded_run.cpp step_spool.cpp
  LINK gradparity::bisect gradparity::faults gradparity::cli
  PCH reference)
add_library(gradparity::engine ALIAS gradparity_run)
set_target_properties(gradparity_run PROPERTIES EXPORT_NAME engine)

add_executable(gradparity-engine main.cpp)
gradparity_link_optimised_first(gradparity-engine)
target_link_libraries(gradparity-engine PRIVATE gradparity::engine)
if(GRADPARITY_SANITIZE)
  target_compile_definitions(gradparity-engine PRIVATE GRADPARITY_SANITIZED)
endif()
add_dependencies(programs gradparity-engine)
