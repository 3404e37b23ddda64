gradparity_test(capture SOURCES capture_test.cpp LINK gradparity::capture)

# test_cuda_kernel.py loads it.
add_library(kernel_on_host MODULE kernel_on_host.cpp)
target_include_directories(kernel_on_host PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_features(kernel_on_host PRIVATE cxx_std_20)
set_target_properties(kernel_on_host PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
