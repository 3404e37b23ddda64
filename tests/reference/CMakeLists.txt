gradparity_test(reference SOURCES reference_test.cpp LINK gradparity::reference)
