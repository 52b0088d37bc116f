# find_package(Ferrule) gives the targets Ferrule::ferrule, Ferrule::headers and Ferrule::command,
# and the function ferrule_add_plugin.

include("${CMAKE_CURRENT_LIST_DIR}/FerruleTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/FerrulePlugin.cmake")
