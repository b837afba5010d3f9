cmake_minimum_required(VERSION 3.21)

file(STRINGS include/warpmill.h version_lines REGEX "^#define WM_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version_lines}")
list(JOIN version . version)
project(warpmill VERSION ${version} LANGUAGES C)

option(WARPMILL_PYTHON "Build the Python extension" OFF)
option(WARPMILL_TESTS "Build the C tests and the examples" OFF)
option(WARPMILL_SEARCH_TOOLKIT "Take headers from a CUDA toolkit if no wheel has them" ON)
set(WARPMILL_BUNDLE_SHAPES "" CACHE STRING "A list of shapes whose Hopper kernels the wheel is to carry")
if(SKBUILD)
  set(WARPMILL_PYTHON ON)
  set(CMAKE_INSTALL_LIBDIR warpmill/lib)
  set(CMAKE_INSTALL_INCLUDEDIR warpmill/include)
endif()

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Only explicit fmaf may fuse, so that every compiler gives the same bits.
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -ffp-contract=off)

include(GNUInstallDirs)
if(WARPMILL_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python COMPONENTS Interpreter)
endif()
include(cmake/FindWheels.cmake)

# NVRTC is opened at run time. Binaries look for it where it was found while they are in the build folder, and beside
# the package once in a wheel.
get_filename_component(CMAKE_BUILD_RPATH "${WARPMILL_NVRTC_INCLUDE}/../lib" ABSOLUTE)
list(APPEND CMAKE_BUILD_RPATH "${CMAKE_BUILD_RPATH}/../../cuda_nvrtc/lib")

# ---- The library ----

function(embed kind root)
  list(JOIN ARGN "|" files)
  add_custom_command(
    OUTPUT ${kind}_files.c
    COMMAND "${CMAKE_COMMAND}" -DKIND=${kind} "-DROOT=${root}" "-DFILES=${files}" -DOUTPUT=${kind}_files.c
            -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
    DEPENDS ${ARGN} cmake/embed.cmake
    VERBATIM)
endfunction()

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*.h kernels/*.cu)
embed(kernel "${PROJECT_SOURCE_DIR}/kernels" ${kernel_files})

add_library(warpmill_internals INTERFACE)
target_include_directories(warpmill_internals INTERFACE include src kernels)
target_include_directories(warpmill_internals SYSTEM INTERFACE "${WARPMILL_CUDA_INCLUDE}" "${WARPMILL_NVRTC_INCLUDE}")
target_compile_definitions(warpmill_internals INTERFACE _GNU_SOURCE)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
add_library(warpmill_objects OBJECT ${sources})
add_library(warpmill_kernel_text OBJECT kernel_files.c)
target_link_libraries(warpmill_objects PRIVATE warpmill_internals)
target_link_libraries(warpmill_kernel_text PRIVATE warpmill_internals)

add_library(warpmill SHARED $<TARGET_OBJECTS:warpmill_objects> $<TARGET_OBJECTS:warpmill_kernel_text>)
add_library(warpmill_static STATIC $<TARGET_OBJECTS:warpmill_objects> $<TARGET_OBJECTS:warpmill_kernel_text>)
foreach(library warpmill warpmill_static)
  target_include_directories(${library} PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                               "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  target_link_libraries(${library} PRIVATE pthread ${CMAKE_DL_LIBS} m)
  add_library(warpmill::${library} ALIAS ${library})
endforeach()
# The ABI only grows, so the soname never changes.
set_target_properties(warpmill PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
set_target_properties(warpmill_static PROPERTIES OUTPUT_NAME warpmill)

# ---- What is built on it ----

# `warpmill emit` writes all of these C files, and the headers that they include.
file(GLOB_RECURSE support_files CONFIGURE_DEPENDS include/*.h emit/*.[ch] emit/*.py emit/*.in src/*.h src/plan/*.inc
     src/plan/*.c src/families/parts/*.c src/ops/common/*.c)
list(FILTER support_files EXCLUDE REGEX "/(tuning|tuning_key|operations|common/dequantize|common/packed).c$")
file(GLOB families CONFIGURE_DEPENDS src/families/*.c)
foreach(family IN LISTS families)
  file(STRINGS "${family}" does_gemm REGEX "\\.complete = ")
  if(does_gemm)
    list(APPEND support_files "${family}")
  endif()
endforeach()
foreach(name base/device base/error base/hash base/locks base/structs base/text base/warning cpu/gemm cpu/index
             cpu/quantize cpu/threads driver/capture driver/driver driver/share driver/tensor_map exec/call exec/choices
             exec/gpu exec/run
             families/add_groups families/add_parts families/quantize families/repack families/upload
             ops/conv2d/lower ops/conv2d/operands ops/fp8_gemm/lower ops/gemm/lower ops/grouped_gemm/lower
             ops/prenorm_gemm/lower shapes/describe)
  list(APPEND support_files "${PROJECT_SOURCE_DIR}/src/${name}.c")
endforeach()
list(APPEND support_files "${PROJECT_SOURCE_DIR}/LICENSE")
embed(support "${PROJECT_SOURCE_DIR}" ${support_files})

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(warpmill_cli ${cli_sources} support_files.c)
target_include_directories(warpmill_cli PRIVATE cli)
target_link_libraries(warpmill_cli PRIVATE warpmill_static warpmill_internals)
set_target_properties(warpmill_cli PROPERTIES OUTPUT_NAME warpmill)

if(WARPMILL_PYTHON)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.c)
  set(header_reader "${PROJECT_SOURCE_DIR}/python/binding/read_header.py" "${PROJECT_SOURCE_DIR}/include/warpmill.h")
  add_custom_command(OUTPUT from_header.inc COMMAND Python::Interpreter ${header_reader} from_header.inc
                     DEPENDS ${header_reader} VERBATIM)
  Python_add_library(_core MODULE ${binding_sources} from_header.inc)
  target_include_directories(_core PRIVATE "${PROJECT_BINARY_DIR}")
  target_compile_definitions(_core PRIVATE Py_LIMITED_API=0x030A0000)
  target_include_directories(_core SYSTEM PRIVATE "${WARPMILL_DLPACK_INCLUDE}")
  if(SKBUILD)
    target_link_libraries(_core PRIVATE warpmill)
  else()
    target_link_libraries(_core PRIVATE warpmill_static)
    target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
  endif()
  set_target_properties(_core PROPERTIES SUFFIX .abi3.so)
endif()

if(WARPMILL_PYTHON AND NOT SKBUILD)
  # Makes python/ importable in place.
  add_custom_target(package_in_place ALL
    COMMAND "${CMAKE_COMMAND}" -E copy_if_different $<TARGET_FILE:_core> "${PROJECT_SOURCE_DIR}/python/warpmill/"
    COMMAND "${CMAKE_COMMAND}" -E copy_if_different $<TARGET_FILE:warpmill_cli> "${PROJECT_SOURCE_DIR}/python/warpmill/warpmill-cli"
    VERBATIM)
endif()

if(WARPMILL_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
  add_subdirectory(examples)
  # bench/stored_sweeps.py and emitted folders build these themselves; here they are only kept compiling.
  add_library(built_elsewhere OBJECT bench/cost_model.c emit/launcher.c emit/supply.c)
  target_link_libraries(built_elsewhere PRIVATE warpmill_internals)
endif()

# ---- Installing ----

if(SKBUILD)
  # A wheel would hold a copy in place of each link. So the file has its soname, and -lwarpmill finds a linker script.
  set_target_properties(warpmill PROPERTIES VERSION 0
                        INSTALL_RPATH "$ORIGIN/../../nvidia/cu13/lib;$ORIGIN/../../nvidia/cuda_nvrtc/lib")
  install(TARGETS warpmill EXPORT warpmill LIBRARY NAMELINK_SKIP)
  file(GENERATE OUTPUT linker_script CONTENT "INPUT($<TARGET_SONAME_FILE_NAME:warpmill>)\n")
  install(FILES "${PROJECT_BINARY_DIR}/linker_script" TYPE LIB RENAME libwarpmill.so)
  # LD_LIBRARY_PATH may choose NVRTC, but may not give the extension another version's library.
  target_link_options(warpmill PRIVATE LINKER:--enable-new-dtags)
  target_link_options(warpmill_cli PRIVATE LINKER:--enable-new-dtags)
  target_link_options(_core PRIVATE LINKER:--disable-new-dtags)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  # The program has its own copy of the code, as it calls much that the library does not export.
  set_target_properties(warpmill_cli PROPERTIES OUTPUT_NAME warpmill-cli
                        INSTALL_RPATH "$ORIGIN/../nvidia/cu13/lib;$ORIGIN/../nvidia/cuda_nvrtc/lib")
  install(TARGETS _core warpmill_cli DESTINATION warpmill)
  if(WARPMILL_BUNDLE_SHAPES)
    get_filename_component(shapes "${WARPMILL_BUNDLE_SHAPES}" ABSOLUTE)
    add_custom_command(
      OUTPUT bundle/manifest.txt
      COMMAND warpmill_cli bundle "${shapes}" --arch sm_90a --out bundle --force
      DEPENDS warpmill_cli "${shapes}"
      VERBATIM)
    add_custom_target(shipped_bundle ALL DEPENDS bundle/manifest.txt)
    install(DIRECTORY "${PROJECT_BINARY_DIR}/bundle" DESTINATION warpmill)
  endif()
else()
  install(TARGETS warpmill warpmill_static EXPORT warpmill)
  install(TARGETS warpmill_cli)
endif()

include(CMakePackageConfigHelpers)
install(FILES include/warpmill.h TYPE INCLUDE)
install(EXPORT warpmill NAMESPACE warpmill:: FILE warpmillConfig.cmake DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/warpmill")
write_basic_package_version_file(warpmillConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/warpmillConfigVersion.cmake" DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/warpmill")
file(RELATIVE_PATH pc_to_prefix "/prefix/${CMAKE_INSTALL_LIBDIR}/pkgconfig" /prefix)
configure_file(cmake/warpmill.pc.in warpmill.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/warpmill.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
