gradparity_test(compat SOURCES released_test.cpp LINK gradparity::diagnose gradparity::report)
