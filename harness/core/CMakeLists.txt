gradparity_library(core
  SOURCES box.cpp collective.cpp dtype.cpp fields.cpp files.cpp json.cpp mesh.cpp parallel.cpp text.cpp
  LINK nlohmann_json::nlohmann_json fmt::fmt Threads::Threads)
