gradparity_library(scenario
  SOURCES defaults.cpp layout.cpp precision.cpp read.cpp write.cpp
  LINK gradparity::core)
