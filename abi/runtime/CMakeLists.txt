file(GLOB sources CONFIGURE_DEPENDS */*.c)

# The unit tests link this archive, to reach what the shared library hides.
add_library(ferrule_internal STATIC ${sources})
target_include_directories(ferrule_internal PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferrule_internal PUBLIC
    ferrule_cpu dependency::ffi dependency::json dependency::msgpack dependency::pcre2
    dependency::utf8proc dependency::xxhash dependency::yajl ${CMAKE_DL_LIBS})

add_library(ferrule SHARED)
add_library(Ferrule::ferrule ALIAS ferrule)
set_target_properties(ferrule PROPERTIES LINKER_LANGUAGE C)
target_sources(ferrule PRIVATE $<TARGET_OBJECTS:ferrule_internal>)
target_link_libraries(ferrule PUBLIC Ferrule::headers PRIVATE ferrule_internal)
ferrule_export_only(ferrule fr_*)

install(TARGETS ferrule EXPORT Ferrule DESTINATION lib)
