gradparity_library(compare
  SOURCES bits.cpp kernel.cpp measure.cpp stored_tensor.cpp tensor.cpp
  LINK gradparity::capture gradparity::noise hwy::hwy)
# Highway compiles this file once per instruction set, by including it again.
set_source_files_properties(kernel.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
