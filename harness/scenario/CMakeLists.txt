gradparity_library(scenario
  SOURCES defaults.cpp layout.cpp precision.cpp read.cpp sources.cpp write.cpp
  LINK gradparity::core)
