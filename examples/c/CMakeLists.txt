# From the project's root, after `cargo xtask sdk`:
#
#     . target/sdk/set_env.sh
#     cmake -S examples/c -B target/examples-c && cmake --build target/examples-c

cmake_minimum_required(VERSION 3.13)
project(hccl_examples C)
set(CMAKE_C_STANDARD 11)

find_package(hccl 0.1 REQUIRED)
find_package(Threads REQUIRED)

foreach(example quick_start processes config groups rank_table)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE hccl::hccl Threads::Threads)
endforeach()

# Custom operators on HCOMM.
add_library(operators STATIC operators/send_recv.c operators/all_gather.c operators/world.c)
target_link_libraries(operators PUBLIC hccl::hccl)
foreach(program demo timing)
  add_executable(operators_${program} operators/${program}.c)
  target_link_libraries(operators_${program} PRIVATE operators)
endforeach()
