gradparity_library(compare
  SOURCES bits.cpp digest.cpp kernel.cpp measure.cpp narrow.cpp patches.cpp pursuit.cpp sketched_tensor.cpp stored_tensor.cpp
          tensor.cpp viewed_tensor.cpp
  LINK gradparity::capture gradparity::noise hwy::hwy)
# Highway compiles this file once per instruction set, by including it again.
set_source_files_properties(kernel.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
