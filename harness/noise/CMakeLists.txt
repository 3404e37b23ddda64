gradparity_library(noise
  SOURCES model.cpp quantiles.cpp rounding.cpp
  LINK gradparity::capture)
