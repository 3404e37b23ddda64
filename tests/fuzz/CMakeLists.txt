# libFuzzer targets. scripts/fuzz configures a tree for them, with -fsanitize=fuzzer-no-link,address,undefined.

foreach(name capture report scenario layout)
  add_executable(fuzz_${name} fuzz_${name}.cpp)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
target_link_libraries(fuzz_capture PRIVATE gradparity::diagnose)
target_link_libraries(fuzz_report PRIVATE gradparity::report)
target_link_libraries(fuzz_scenario PRIVATE gradparity::scenario)
target_link_libraries(fuzz_layout PRIVATE gradparity::scenario)
