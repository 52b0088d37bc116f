ferrule_find(curl libcurl4-openssl-dev curl/curl.h curl)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(ferrule_command ${sources})
set_target_properties(ferrule_command PROPERTIES OUTPUT_NAME ferrule INSTALL_RPATH $ORIGIN/../lib)
target_include_directories(ferrule_command PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(ferrule_command PRIVATE TRITON_FOLDER="${FERRULE_TRITON_FOLDER}")
target_link_libraries(ferrule_command PRIVATE
    Ferrule::ferrule ferrule_host_common dependency::curl dependency::json m)

install(TARGETS ferrule_command DESTINATION bin)
