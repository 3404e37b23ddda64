gradparity_library(faults
  SOURCES arithmetic.cpp casts.cpp catalogue.cpp context.cpp experts.cpp pipeline.cpp ranks.cpp
          reductions.cpp scaling.cpp state.cpp updates.cpp
  LINK gradparity::parallel
  PCH reference)
