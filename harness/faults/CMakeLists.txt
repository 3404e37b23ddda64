gradparity_library(faults
  SOURCES arithmetic.cpp casts.cpp catalogue.cpp clipping.cpp needs.cpp ranks.cpp reductions.cpp scaling.cpp sight.cpp
          state.cpp updates.cpp
  LINK gradparity::parallel
  PCH reference)
