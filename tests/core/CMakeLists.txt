gradparity_test(core SOURCES core_test.cpp LINK gradparity::core)
