# Compiler settings and the folder layout. The build tree is laid out like an installation, because
# the library finds its plugins and its CUDA backend relative to itself.

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(FERRULE_PLUGIN_FOLDER lib/ferrule/plugins)
set(FERRULE_STARTER_FOLDER ferrule/starter) # in lib
set(FERRULE_TRITON_FOLDER ferrule/triton-backends) # in lib

add_compile_definitions(_GNU_SOURCE FERRULE_VERSION="${PROJECT_VERSION}")

# Contraction is off because a multiply-add that the compiler fuses in one loop and not in another
# would make a row's bits depend on which loop handled it.
set(c_options -ffp-contract=off -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wvla
    -Wstrict-prototypes -Wmissing-prototypes -Wno-missing-field-initializers -Wno-format-truncation)
if(FERRULE_WERROR)
    list(APPEND c_options -Werror)
endif()
if(FERRULE_SANITIZE)
    list(APPEND c_options -fsanitize=${FERRULE_SANITIZE} -fno-sanitize-recover=all
        -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${FERRULE_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_options}>")
