nanobind_add_module(_disk STABLE_ABI NB_STATIC NOMINSIZE bindings.cpp table.cpp transfer.cpp)
install(TARGETS _disk LIBRARY DESTINATION kvpool_native)
