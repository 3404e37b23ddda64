gradparity_library(scenario
  SOURCES layout.cpp precision.cpp read.cpp sources.cpp write.cpp
  LINK gradparity::core)
