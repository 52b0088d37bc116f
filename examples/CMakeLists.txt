# This builds as a part of Ferrule, and also on its own against an installed one.
cmake_minimum_required(VERSION 3.22)
project(FerruleExamples LANGUAGES C)

if(PROJECT_IS_TOP_LEVEL)
    find_package(Ferrule 1.0 REQUIRED)
endif()

add_executable(generate generate.c)
target_link_libraries(generate PRIVATE Ferrule::ferrule)

find_path(json_INCLUDE_DIR json-c/json.h REQUIRED)
find_library(json_LIBRARY json-c REQUIRED)
add_executable(scheduler scheduler.c)
target_include_directories(scheduler PRIVATE ${json_INCLUDE_DIR})
target_link_libraries(scheduler PRIVATE Ferrule::ferrule ${json_LIBRARY})

# An example plugin is not a bundled one, so it lies where the runtime does not look by itself.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib/examples)
ferrule_add_plugin(apertus custom-layer/apertus.c)
ferrule_add_plugin(diffllama general-layers/diffllama.c)
ferrule_add_plugin(gpt_neox allowed-dtypes/gpt_neox.c)
ferrule_add_plugin(smollm3 metadata-override/smollm3.c)
add_subdirectory(gpt2)
add_subdirectory(starter)

if(NOT PROJECT_IS_TOP_LEVEL)
    # For the tests: an architecture that no host can have heard of.
    ferrule_add_plugin(renamed-gpt2 gpt2/gpt2.c)
    target_compile_definitions(renamed-gpt2 PRIVATE
        GPT2_MODEL_TYPE="quillon" GPT2_CLASS_NAME="QuillonForCausalLM")
endif()
