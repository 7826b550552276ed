find_package(Threads REQUIRED)
# NOMINSIZE: nanobind would otherwise optimise the copy loops for size.
nanobind_add_module(_copy STABLE_ABI NB_STATIC NOMINSIZE bindings.cpp finite.cpp move.cpp plan.cpp)
target_link_libraries(_copy PRIVATE Threads::Threads)
install(TARGETS _copy LIBRARY DESTINATION kvpool_native)
