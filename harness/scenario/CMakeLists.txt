gradparity_library(scenario
  SOURCES layout.cpp precision.cpp read.cpp write.cpp
  LINK gradparity::core)
