gradparity_library(launch
  SOURCES child.cpp job.cpp one_process.cpp out_folder.cpp runner.cpp
  LINK gradparity::isolation gradparity::diagnose $<LINK_ONLY:libuv::libuv>)
target_include_directories(gradparity_launch SYSTEM PRIVATE ${libuv_INCLUDE_DIR})
