file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
gradparity_library(diagnose SOURCES ${sources} LINK gradparity::compare)
