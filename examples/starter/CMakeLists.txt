cmake_minimum_required(VERSION 3.22)
set(CMAKE_BUILD_TYPE Release CACHE STRING "Debug, Release or RelWithDebInfo")
project(starter_plugin LANGUAGES C)

if(NOT TARGET Ferrule::headers)
    # pip installs Ferrule where CMake does not look, so ask the command. Ferrule_DIR overrides it.
    execute_process(COMMAND ferrule path lib OUTPUT_VARIABLE lib OUTPUT_STRIP_TRAILING_WHITESPACE)
    find_package(Ferrule 1.0 REQUIRED HINTS "${lib}/cmake/Ferrule")
endif()

ferrule_add_plugin(starter_plugin starter.c)
set_target_properties(starter_plugin PROPERTIES OUTPUT_NAME "starter")

enable_testing()
set(plugin $<TARGET_FILE:starter_plugin>)
set(model ${CMAKE_CURRENT_SOURCE_DIR}/model)
add_test(NAME validates COMMAND Ferrule::command validate ${plugin} ${model})
add_test(NAME generates COMMAND Ferrule::command run ${model} "hello"
    --plugin ${plugin} --dummy-weights --max-tokens 8)
