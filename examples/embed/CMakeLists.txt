# Two programs outside gradparity's tree. Configure with -DCMAKE_PREFIX_PATH=<where gradparity is installed>.
cmake_minimum_required(VERSION 3.25)
project(gradparity_examples LANGUAGES CXX)

find_package(gradparity REQUIRED)

add_executable(trainer trainer.cpp)
target_link_libraries(trainer PRIVATE gradparity::judge gradparity::torch)

add_executable(own_model own_model.cpp)
target_link_libraries(own_model PRIVATE gradparity::engine)
