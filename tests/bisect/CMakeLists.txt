gradparity_test(bisect SOURCES search_test.cpp LINK gradparity::bisect)
