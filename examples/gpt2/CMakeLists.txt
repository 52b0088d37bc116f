# Copy this folder to start a plugin of your own. It builds against an installed Ferrule:
#
#     cmake -S . -B build -DFerrule_DIR="$(ferrule path lib)/cmake/Ferrule" && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(FerruleGpt2 LANGUAGES C)

if(PROJECT_IS_TOP_LEVEL)
    find_package(Ferrule 0.1 REQUIRED)
endif()

add_library(gpt2 MODULE gpt2.c)
set_target_properties(gpt2 PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden)
target_link_libraries(gpt2 PRIVATE Ferrule::headers m)
