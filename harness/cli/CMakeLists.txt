gradparity_library(cli
  SOURCES bisect.cpp cli11.cpp engine.cpp faults.cpp flags.cpp main.cpp process.cpp report.cpp run.cpp selftest.cpp
  LINK gradparity::report $<BUILD_INTERFACE:CLI11::CLI11>
  PCH cli)
# Parsing a command line takes no time, but optimising CLI11's templates does.
target_compile_options(gradparity_cli PRIVATE -O0)
set_source_files_properties(cli11.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

foreach(command diff inspect explain)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${command}.cpp)
    string(TOUPPER ${command} name)
    target_sources(gradparity_cli PRIVATE ${command}.cpp)
    target_compile_definitions(gradparity_cli PRIVATE GRADPARITY_HAS_${name})
    target_link_libraries(gradparity_cli PUBLIC gradparity::diagnose)
  endif()
endforeach()

# The light program, which needs neither LibTorch nor MPI.
add_executable(gradparity light.cpp)
target_link_libraries(gradparity PRIVATE gradparity::cli)
add_dependencies(programs gradparity)
