gradparity_library(cli
  SOURCES bisect.cpp check.cpp cli11.cpp diff.cpp engine.cpp explain.cpp faults.cpp flags.cpp inspect.cpp judging.cpp
          main.cpp process.cpp record.cpp report.cpp run.cpp selftest.cpp sketch.cpp vary.cpp
          launch/descendants.cpp launch/flags.cpp launch/job.cpp launch/journal.cpp launch/one_process.cpp
  LINK gradparity::bisect gradparity::report gradparity::diagnose $<BUILD_INTERFACE:CLI11::CLI11>
       $<LINK_ONLY:libuv::libuv>
  PCH cli)
target_include_directories(gradparity_cli SYSTEM PRIVATE ${libuv_INCLUDE_DIR})
# Parsing a command line takes no time, but optimising CLI11's templates does.
target_compile_options(gradparity_cli PRIVATE -O0)
set_source_files_properties(cli11.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

# The light program, which needs neither LibTorch nor MPI.
add_executable(gradparity light.cpp)
gradparity_link_optimised_first(gradparity)
target_link_libraries(gradparity PRIVATE gradparity::cli)
add_dependencies(programs gradparity)
add_dependencies(gradparity gradparity-fold)

# `check` finds the recorder in a build tree where an installation has it.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/gradparity)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python ${PROJECT_BINARY_DIR}/share/gradparity/python SYMBOLIC)
