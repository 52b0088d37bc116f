ferrule_find(cmocka libcmocka-dev cmocka.h cmocka)

add_subdirectory(unit)
add_subdirectory(abi)
add_subdirectory(validate)
add_subdirectory(drivers)
