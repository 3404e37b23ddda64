gradparity_library(launch
  SOURCES child.cpp job.cpp one_process.cpp out_folder.cpp runner.cpp
  LINK gradparity::isolation gradparity::diagnose)
