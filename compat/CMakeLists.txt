# The released headers whose subjects have moved, and the forwarding behind them. Nothing in the project uses them.

target_sources(gradparity_compare PRIVATE bounds.cpp)
target_sources(gradparity_diagnose PRIVATE comparison.cpp convert.cpp evidence.cpp rules.cpp)
target_sources(gradparity_report PRIVATE report.cpp)
target_include_directories(gradparity_compare PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
