gradparity_library(core
  SOURCES box.cpp collective.cpp dtype.cpp fields.cpp files.cpp json.cpp json_tree.cpp launcher.cpp mesh.cpp
          parallel.cpp text.cpp suggestions.cpp
  LINK nlohmann_json::nlohmann_json fmt::fmt Threads::Threads)
# Both are header-only, and no header of ours includes them, so neither reaches the installed package.
target_include_directories(gradparity_core SYSTEM PRIVATE ${utfcpp_INCLUDE_DIR}
                           $<TARGET_PROPERTY:Taskflow::Taskflow,INTERFACE_INCLUDE_DIRECTORIES>)
