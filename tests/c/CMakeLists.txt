# Each is a program that exits with 0 if all its checks hold. The first three reach inside the library.
foreach(name schedule schedule_of_k planner)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE warpmill_static warpmill_internals)
  add_test(NAME ${name} COMMAND test_${name})
endforeach()

add_executable(test_api test_api.c)
target_link_libraries(test_api PRIVATE warpmill::warpmill)
add_test(NAME api COMMAND test_api)

# Tools for the Python tests.
add_executable(tuning_tool tuning_tool.c)
target_link_libraries(tuning_tool PRIVATE warpmill_static warpmill_internals)
add_executable(helper_kernels helper_kernels.c)
target_link_libraries(helper_kernels PRIVATE warpmill_static warpmill_internals)
