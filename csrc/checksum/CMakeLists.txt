nanobind_add_module(_checksum STABLE_ABI NB_STATIC bindings.cpp)
install(TARGETS _checksum LIBRARY DESTINATION kvpool_native)
