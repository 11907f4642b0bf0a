# Defines hccl::hccl, which has the HCCL, runtime and profiling calls.
# It lies under share/ because CMake on Debian does not search lib64/.

if(NOT TARGET hccl::hccl)
  get_filename_component(_hccl_home "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(hccl::hccl SHARED IMPORTED)
  set_target_properties(hccl::hccl PROPERTIES
    IMPORTED_LOCATION "${_hccl_home}/lib64/libhccl.so"
    IMPORTED_SONAME libhccl.so
    INTERFACE_INCLUDE_DIRECTORIES "${_hccl_home}/include")
  unset(_hccl_home)
endif()
