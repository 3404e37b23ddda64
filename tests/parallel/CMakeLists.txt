gradparity_test(parallel SOURCES engine_test.cpp LINK gradparity::parallel)
