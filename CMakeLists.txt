cmake_minimum_required(VERSION 3.18)
project(kvpool LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc/copy)
add_subdirectory(csrc/index)
add_subdirectory(csrc/checksum)
add_subdirectory(csrc/disk)
