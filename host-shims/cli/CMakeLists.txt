ferrule_find(curl libcurl4-openssl-dev curl/curl.h curl)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(ferrule_command ${sources})
add_executable(Ferrule::command ALIAS ferrule_command)
set_target_properties(ferrule_command PROPERTIES
    OUTPUT_NAME ferrule EXPORT_NAME command INSTALL_RPATH $ORIGIN/../lib)
target_include_directories(ferrule_command PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(ferrule_command PRIVATE
    STARTER_FOLDER="${FERRULE_STARTER_FOLDER}" TRITON_FOLDER="${FERRULE_TRITON_FOLDER}")
target_link_libraries(ferrule_command PRIVATE
    Ferrule::ferrule ferrule_host_common dependency::curl dependency::json m)

install(TARGETS ferrule_command EXPORT Ferrule DESTINATION bin)

# The project that `ferrule new` copies.
set(starter ${PROJECT_SOURCE_DIR}/examples/starter)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/ferrule)
file(CREATE_LINK ${starter} ${PROJECT_BINARY_DIR}/lib/${FERRULE_STARTER_FOLDER} SYMBOLIC)
install(DIRECTORY ${starter}/ DESTINATION lib/${FERRULE_STARTER_FOLDER} PATTERN build EXCLUDE)
