gradparity_library(cli
  SOURCES bisect.cpp check.cpp check_reference.cpp cli11.cpp diff.cpp engine.cpp explain.cpp flags.cpp inspect.cpp
          judging.cpp main.cpp record.cpp report.cpp runs.cpp sketch.cpp vary.cpp watch.cpp
  LINK gradparity::bisect gradparity::report gradparity::diagnose gradparity::launch $<BUILD_INTERFACE:CLI11::CLI11>
  PCH cli)
# Parsing a command line takes no time, but optimising CLI11's templates does.
target_compile_options(gradparity_cli PRIVATE -O0)
set_source_files_properties(cli11.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

# The light program, which needs neither LibTorch nor MPI.
add_executable(gradparity light.cpp)
gradparity_link_optimised_first(gradparity)
target_link_libraries(gradparity PRIVATE gradparity::cli)
add_dependencies(programs gradparity)
get_property(modules GLOBAL PROPERTY GRADPARITY_MODULES)
add_dependencies(gradparity ${modules})

# `check` finds the recorder in a build tree where an installation has it.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/gradparity)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python ${PROJECT_BINARY_DIR}/share/gradparity/python SYMBOLIC)
