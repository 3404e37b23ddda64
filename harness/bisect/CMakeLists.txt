gradparity_library(bisect
  SOURCES command_pair.cpp ingredients.cpp reruns.cpp scenario_search.cpp settings_search.cpp sizes.cpp
  LINK gradparity::report gradparity::scenario)
