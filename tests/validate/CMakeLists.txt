# One decoder, built once with each version of its layer.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/test-plugins/validate)

add_library(toy_cpu_layers STATIC plugins/cpu_layers.c)
if(FERRULE_HAS_CUDA)
    add_library(toy_cuda_layers STATIC plugins/cuda_layers.cu)
endif()

# add_toy(NAME [CPU function] [CUDA function])
function(add_toy name)
    cmake_parse_arguments(given "" "CPU;CUDA" "" ${ARGN})
    ferrule_add_plugin(toy_${name} plugins/decoder.c)
    set_target_properties(toy_${name} PROPERTIES OUTPUT_NAME ${name})
    if(given_CPU)
        target_link_libraries(toy_${name} PRIVATE toy_cpu_layers m)
        target_compile_definitions(toy_${name} PRIVATE ON_CPU=${given_CPU})
    endif()
    if(given_CUDA AND FERRULE_HAS_CUDA)
        target_link_libraries(toy_${name} PRIVATE toy_cuda_layers)
        target_compile_definitions(toy_${name} PRIVATE ON_CUDA=${given_CUDA})
    endif()
endfunction()

add_toy(sound CPU sound_on_cpu CUDA sound_on_cuda)
add_toy(cpu_only CPU sound_on_cpu)

foreach(mistake one_sequence row_as_position own_state dirty_scratch divides_by_zero writes_zeroes
        never_rewinds gives_up aborts exits hangs)
    add_toy(${mistake} CPU ${mistake})
endforeach()

if(FERRULE_HAS_CUDA)
    add_toy(cuda_only CUDA sound_on_cuda)
    foreach(mistake skips_tiles counts_on_host waits_for_device takes_cosine)
        add_toy(${mistake} CPU sound_on_cpu CUDA ${mistake})
    endforeach()
endif()

ferrule_add_plugin(toy_drafters plugins/drafters.c)
set_target_properties(toy_drafters PROPERTIES OUTPUT_NAME drafters)
target_link_libraries(toy_drafters PRIVATE toy_cpu_layers m)

# The sound decoder, built wrongly.
foreach(mistake leaks_symbols calls_host links_host)
    add_toy(${mistake} CPU sound_on_cpu)
endforeach()
set_target_properties(toy_leaks_symbols toy_calls_host PROPERTIES LINK_OPTIONS "")
set_target_properties(toy_leaks_symbols PROPERTIES C_VISIBILITY_PRESET default)
target_sources(toy_leaks_symbols PRIVATE plugins/cpu_layers.c)
target_sources(toy_calls_host PRIVATE plugins/version_check.c)
target_sources(toy_links_host PRIVATE plugins/version_check.c)
target_link_libraries(toy_links_host PRIVATE Ferrule::ferrule)
