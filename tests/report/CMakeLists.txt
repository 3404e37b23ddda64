gradparity_test(report SOURCES report_test.cpp LINK gradparity::report)
