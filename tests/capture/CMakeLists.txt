gradparity_test(capture SOURCES capture_test.cpp LINK gradparity::capture)
