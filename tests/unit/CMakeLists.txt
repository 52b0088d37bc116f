# Each test_NAME.c is one cmocka program. Every other source here is a helper that they all get.
file(GLOB programs CONFIGURE_DEPENDS test_*.c)
file(GLOB helpers CONFIGURE_DEPENDS *.c *.h)
list(REMOVE_ITEM helpers ${programs} "")

add_library(unit_helpers STATIC ${helpers})
set_target_properties(unit_helpers PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(unit_helpers PUBLIC ferrule_internal dependency::cmocka)

foreach(program ${programs})
    get_filename_component(name ${program} NAME_WE)
    add_executable(${name} ${program})
    target_link_libraries(${name} PRIVATE unit_helpers)
    add_dependencies(${name} bundled_plugins)
    add_test(NAME ${name} COMMAND ${name})
endforeach()

target_link_options(test_tokenizer_allocation PRIVATE
    LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=strdup)

# This one stands between the engine and these functions, to watch, hold and fail them.
foreach(function fr_model_describe fr_step_forward fr_step_sample fr_step_wait fr_step_read_logits
        malloc calloc realloc strdup)
    target_link_options(test_engine_faults PRIVATE LINKER:--wrap=${function})
endforeach()
