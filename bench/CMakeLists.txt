add_executable(bench_step step.cpp)
target_link_libraries(bench_step PRIVATE gradparity::parallel)
target_precompile_headers(bench_step REUSE_FROM gradparity_reference)
set_target_properties(bench_step PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
# The shared header was compiled for libraries.
target_compile_options(bench_step PRIVATE -fPIC)
set_target_properties(bench_step PROPERTIES POSITION_INDEPENDENT_CODE OFF)
