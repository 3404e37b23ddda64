gradparity_library(capture
  SOURCES capture.cpp field.cpp key.cpp record_reader.cpp record_writer.cpp safetensors.cpp step.cpp view.cpp
  LINK gradparity::core)
