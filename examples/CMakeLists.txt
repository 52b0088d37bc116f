# This builds as a part of Ferrule, and also on its own against an installed one.
cmake_minimum_required(VERSION 3.22)
project(FerruleExamples LANGUAGES C)

if(PROJECT_IS_TOP_LEVEL)
    find_package(Ferrule 0.1 REQUIRED)
endif()

add_executable(generate generate.c)
target_link_libraries(generate PRIVATE Ferrule::ferrule)
