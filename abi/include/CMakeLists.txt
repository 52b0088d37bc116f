add_library(ferrule_headers INTERFACE)
add_library(Ferrule::headers ALIAS ferrule_headers)
set_target_properties(ferrule_headers PROPERTIES EXPORT_NAME headers)
target_include_directories(ferrule_headers INTERFACE
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}> $<INSTALL_INTERFACE:include>)

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/ferrule ${PROJECT_BINARY_DIR}/include/ferrule SYMBOLIC)

install(TARGETS ferrule_headers EXPORT Ferrule)
install(DIRECTORY ferrule DESTINATION include)
