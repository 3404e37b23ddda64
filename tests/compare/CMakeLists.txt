gradparity_test(compare SOURCES compare_test.cpp LINK gradparity::compare)
