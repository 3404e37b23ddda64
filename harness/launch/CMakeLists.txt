gradparity_library(launch
  SOURCES child.cpp job.cpp name_map.cpp nodes.cpp one_process.cpp out_folder.cpp runner.cpp spool.cpp
  LINK gradparity::isolation gradparity::diagnose)
