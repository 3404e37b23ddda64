gradparity_test(diagnose SOURCES judge_test.cpp LINK gradparity::diagnose)
