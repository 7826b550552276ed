nanobind_add_module(_index STABLE_ABI NB_STATIC NOMINSIZE allocator.cpp bindings.cpp index.cpp policy.cpp reuse.cpp)
install(TARGETS _index LIBRARY DESTINATION kvpool_native)
