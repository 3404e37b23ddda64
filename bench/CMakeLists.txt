foreach(name noise step)
  add_executable(bench_${name} ${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE gradparity::engine)
  target_precompile_headers(bench_${name} REUSE_FROM gradparity_reference)
  # The shared header was compiled for libraries.
  target_compile_options(bench_${name} PRIVATE -fPIC)
  set_target_properties(bench_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench
                                                 POSITION_INDEPENDENT_CODE OFF)
endforeach()
