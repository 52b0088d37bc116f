file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(triton_ferrule MODULE ${sources})
set(folder lib/${FERRULE_TRITON_FOLDER}/ferrule)
set_target_properties(triton_ferrule PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder} INSTALL_RPATH $ORIGIN/../../..)
target_link_libraries(triton_ferrule PRIVATE
    Ferrule::ferrule ferrule_host_common dependency::json dependency::utf8proc Threads::Threads m)
ferrule_export_only(triton_ferrule TRITONBACKEND_*)
# The server supplies its functions as it loads the backend. Its library's name varies by build.
target_link_options(triton_ferrule PRIVATE LINKER:-z,undefs)

install(TARGETS triton_ferrule DESTINATION ${folder})
