# Building plugins. find_package(Ferrule) includes this file, and so does Ferrule's own build.

# Makes a shared library export only the symbols that match a pattern, so that nothing linked into
# it can capture, or be captured by, a symbol of the host process. Its calls to its own exports stay
# within it too, although the host may hold another release with the same names.
function(ferrule_export_only target pattern)
    set(script "${CMAKE_CURRENT_BINARY_DIR}/${target}.version")
    file(CONFIGURE OUTPUT "${script}" CONTENT "{ global: ${pattern}; local: *; };\n")
    target_link_options(${target} PRIVATE
        "SHELL:-Xlinker \"--version-script=${script}\"" LINKER:--exclude-libs,ALL LINKER:-Bsymbolic
        LINKER:-z,nodelete)
    # Clang leaves a sanitizer's own symbols to the program.
    if(NOT FERRULE_SANITIZE AND NOT CMAKE_C_FLAGS MATCHES "-fsanitize")
        target_link_options(${target} PRIVATE LINKER:-z,defs)
    endif()
endfunction()

# ferrule_add_plugin(NAME SOURCE...) adds the target NAME, which builds NAME.so against the public
# headers alone.
function(ferrule_add_plugin name)
    add_library(${name} MODULE ${ARGN})
    set_target_properties(${name} PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden)
    target_compile_features(${name} PRIVATE c_std_11)
    # Or a layer's bits could depend on which of the compiler's loops handled the row.
    target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:C>:-ffp-contract=off>)
    target_link_libraries(${name} PRIVATE Ferrule::headers m)
    ferrule_export_only(${name} fr_plugin_entry)
endfunction()
