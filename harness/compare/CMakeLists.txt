gradparity_library(compare
  SOURCES bits.cpp bounds.cpp kernel.cpp measure.cpp
  LINK gradparity::capture hwy::hwy)
# Highway compiles this file once per instruction set, by including it again.
set_source_files_properties(kernel.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
