# Third-party libraries, as the targets dependency::NAME.

find_package(Threads REQUIRED)

# Each list of names puts a position-independent archive first where distributions ship one: linked
# statically and hidden, it cannot clash with the host's copy of the same library.
function(ferrule_find name package header)
    find_path(${name}_INCLUDE_DIR ${header})
    find_library(${name}_LIBRARY NAMES ${ARGN})
    if(NOT ${name}_INCLUDE_DIR OR NOT ${name}_LIBRARY)
        message(FATAL_ERROR "${name} was not found. On Debian or Ubuntu, install ${package}.")
    endif()
    add_library(dependency::${name} UNKNOWN IMPORTED GLOBAL)
    set_target_properties(dependency::${name} PROPERTIES
        IMPORTED_LOCATION ${${name}_LIBRARY}
        INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
endfunction()

ferrule_find(ffi libffi-dev ffi.h libffi_pic.a ffi)
ferrule_find(json libjson-c-dev json-c/json.h libjson-c.a json-c)
ferrule_find(msgpack libmsgpack-dev msgpack.h libmsgpack-c.a libmsgpackc.a msgpack-c msgpackc)
ferrule_find(pcre2 libpcre2-dev pcre2.h libpcre2-8.a pcre2-8)
ferrule_find(utf8proc libutf8proc-dev utf8proc.h libutf8proc.a utf8proc)
ferrule_find(xxhash libxxhash-dev xxhash.h libxxhash.a xxhash)
ferrule_find(yajl libyajl-dev yajl/yajl_parse.h libyajl_s.a yajl)
