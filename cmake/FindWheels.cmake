# Finds headers that come in their makers' wheels: in the Python environment first, then in a CUDA toolkit.
set(wheel_roots "")
if(Python_EXECUTABLE)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
                  OUTPUT_VARIABLE wheel_roots)
endif()
set(toolkit_roots "")
if(WARPMILL_SEARCH_TOOLKIT)
  set(toolkit_roots $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
endif()

function(find_wheel_header variable header wheel)
  find_path(${variable} ${header} HINTS ${wheel_roots} ${toolkit_roots} PATH_SUFFIXES ${ARGN} include NO_CACHE)
  if(NOT ${variable})
    message(FATAL_ERROR "${header} was not found: run `pip install ${wheel}`, or set ${variable} to its folder")
  endif()
  set(${variable} "${${variable}}" PARENT_SCOPE)
endfunction()

find_wheel_header(WARPMILL_CUDA_INCLUDE cuda.h nvidia-cuda-runtime nvidia/cu13/include nvidia/cuda_runtime/include)
find_wheel_header(WARPMILL_NVRTC_INCLUDE nvrtc.h nvidia-cuda-nvrtc nvidia/cu13/include nvidia/cuda_nvrtc/include)
if(WARPMILL_PYTHON)
  # Version 1.3 or later, which torch has from 2.10 on.
  find_wheel_header(WARPMILL_DLPACK_INCLUDE dlpack.h apache-tvm-ffi tvm_ffi/include/dlpack torch/include/ATen)
endif()
