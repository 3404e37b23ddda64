gradparity_library(capture
  SOURCES capture.cpp field.cpp fold.cpp header_json.cpp parts.cpp record_reader.cpp record_writer.cpp safetensors.cpp
          sketch.cpp sketch_fields.cpp step.cpp view.cpp
  LINK gradparity::core)
target_link_libraries(gradparity_capture PRIVATE simdjson::simdjson)
set_source_files_properties(fold.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
if(GRADPARITY_SANITIZE)
  # Choosing a function by the processor happens before a sanitizer has started.
  set_source_files_properties(fold.cpp PROPERTIES COMPILE_DEFINITIONS GRADPARITY_SANITIZED)
endif()

# The recorder's copy of the inner loop, which it finds beside the program.
gradparity_module(gradparity-fold fold.cpp fold_in_team.cpp)
