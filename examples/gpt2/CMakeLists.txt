# This builds against an installed Ferrule:
#
#     cmake -S . -B build -DFerrule_DIR="$(ferrule path lib)/cmake/Ferrule" && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(FerruleGpt2 LANGUAGES C)

if(PROJECT_IS_TOP_LEVEL)
    find_package(Ferrule 1.0 REQUIRED)
endif()

ferrule_add_plugin(gpt2 gpt2.c)
