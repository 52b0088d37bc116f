# What find_package(Ferrule) and pkg-config read. The build tree gets the same files, and none of
# the installed ones holds an absolute path, so an installation can be moved.

include(CMakePackageConfigHelpers)

set(package_folder lib/cmake/Ferrule)
set(version_file ${PROJECT_BINARY_DIR}/${package_folder}/FerruleConfigVersion.cmake)
set(pkg_config_file ${PROJECT_BINARY_DIR}/lib/pkgconfig/ferrule.pc)

write_basic_package_version_file(${version_file} COMPATIBILITY SameMajorVersion)
configure_file(${CMAKE_CURRENT_LIST_DIR}/ferrule.pc.in ${pkg_config_file} @ONLY)
export(EXPORT Ferrule NAMESPACE Ferrule::
    FILE ${PROJECT_BINARY_DIR}/${package_folder}/FerruleTargets.cmake)
foreach(script FerruleConfig.cmake FerrulePlugin.cmake)
    configure_file(${CMAKE_CURRENT_LIST_DIR}/${script} ${package_folder}/${script} COPYONLY)
    install(FILES ${CMAKE_CURRENT_LIST_DIR}/${script} DESTINATION ${package_folder})
endforeach()

install(EXPORT Ferrule NAMESPACE Ferrule:: FILE FerruleTargets.cmake DESTINATION ${package_folder})
install(FILES ${version_file} DESTINATION ${package_folder})
install(FILES ${pkg_config_file} DESTINATION lib/pkgconfig)
