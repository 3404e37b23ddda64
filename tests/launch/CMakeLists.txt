gradparity_test(launch SOURCES one_process_test.cpp LINK gradparity::launch)
