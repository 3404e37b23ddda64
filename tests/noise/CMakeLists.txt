gradparity_test(noise SOURCES noise_test.cpp LINK gradparity::noise)
