gradparity_test(scenario SOURCES scenario_test.cpp LINK gradparity::scenario)
