# What the hosts that are written in C share.
add_library(ferrule_host_common STATIC engine_options.c logit_bias.c)
target_include_directories(ferrule_host_common PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(ferrule_host_common PUBLIC Ferrule::headers)
