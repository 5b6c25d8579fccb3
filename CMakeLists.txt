cmake_minimum_required(VERSION 3.22)
project(systole LANGUAGES CXX)

option(SYSTOLE_WERROR "Treat compiler warnings as errors" OFF)
option(SYSTOLE_UNIT_TESTS "Add the target unit_tests, for the layers below torch" OFF)
set(SYSTOLE_SANITIZE "" CACHE STRING "Sanitizers for unit_tests, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-DNDEBUG")
set(CMAKE_CXX_FLAGS_DEBUG "-g -D_GLIBCXX_ASSERTIONS")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

execute_process(
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/find_torch.py
  OUTPUT_VARIABLE torch COMMAND_ERROR_IS_FATAL ANY)
list(GET torch 0 torch_dir)
list(GET torch 1 torch_version)
message(STATUS "Building against torch ${torch_version} in ${torch_dir}")
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import xla_plugins.xla_cpu_pjrt as plugin; print(plugin.__path__[0], end='')"
  OUTPUT_VARIABLE pjrt_dir COMMAND_ERROR_IS_FATAL ANY)

include_directories(csrc)
include_directories(SYSTEM ${pjrt_dir}/include)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    $<$<BOOL:${SYSTOLE_WERROR}>:-Werror>)
if(SYSTOLE_SANITIZE)
  add_compile_options(-fsanitize=${SYSTOLE_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${SYSTOLE_SANITIZE})
endif()

function(systole_layer name optimisation)
  list(TRANSFORM ARGN REPLACE "(.+)" "csrc/\\1/*.cpp")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${name} OBJECT ${sources})
  target_compile_options(${name} PRIVATE $<$<NOT:$<CONFIG:Debug>>:${optimisation}>)
endfunction()

systole_layer(runtime -O2 base pjrt padding trace dynamic observe compile execute preflight)
# These run once for each new signature, so they are built for size and for a short build.
if(SYSTOLE_SANITIZE)
  # The unit tests reach only the formulas that the targets use.
  systole_layer(lowering -Os hlo lowering/core target)
  set(formulas index/scatter index/sort linalg/matmul nn/spatial pointwise/floats random/random)
  list(TRANSFORM formulas REPLACE "(.+)" "csrc/lowering/\\1.cpp")
  target_sources(lowering PRIVATE ${formulas})
else()
  systole_layer(lowering -Os hlo lowering target)
endif()
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/target/cpu/kernels/*.cpp)
set_property(SOURCE ${kernel_sources} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
set_property(SOURCE ${kernel_sources} PROPERTY COMPILE_OPTIONS
             $<$<NOT:$<CONFIG:Debug>>:-O2> -ffp-contract=fast -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set_property(SOURCE csrc/target/cpu/kernels/avx2.cpp APPEND PROPERTY COMPILE_OPTIONS -mavx2 -mfma)
  set_property(SOURCE csrc/target/cpu/kernels/avx512.cpp APPEND PROPERTY COMPILE_OPTIONS
               -mavx512bw -mavx512vl -mfma)
endif()
systole_layer(backend -O2 aten distributed python)
target_include_directories(backend SYSTEM PRIVATE ${Python_INCLUDE_DIRS} ${torch_dir}/include)
set_source_files_properties(
  csrc/aten/device/profiler.cpp PROPERTIES COMPILE_OPTIONS "-isystem;${torch_dir}/include/kineto"
  COMPILE_DEFINITIONS "USE_KINETO;KINETO_NAMESPACE=libkineto;FMT_HEADER_ONLY"
  SKIP_PRECOMPILE_HEADERS ON)

# Precompiled headers save a third of a cold build, but keep ccache from sharing objects.
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(headers algorithm atomic chrono condition_variable deque filesystem functional map memory
              mutex optional ranges set span sstream string thread unordered_map variant vector)
  list(TRANSFORM headers REPLACE "(.+)" "<\\1>")
  target_precompile_headers(runtime PRIVATE ${headers} <trace/tape.h>)
  target_precompile_headers(lowering PRIVATE ${headers} <hlo/builder.h>)
  target_precompile_headers(backend PRIVATE ${headers} <aten/device/common.h> <ATen/Context.h>
                            <ATen/core/dispatch/Dispatcher.h> <torch/library.h>)
endif()

Python_add_library(_C MODULE WITH_SOABI $<TARGET_OBJECTS:runtime> $<TARGET_OBJECTS:lowering>
                   $<TARGET_OBJECTS:backend>)
# By path and with no RPATH: `import torch` has always loaded these before the module.
foreach(library c10 torch_cpu torch_python)
  target_link_libraries(_C PRIVATE ${torch_dir}/lib/lib${library}.so)
endforeach()
target_link_libraries(_C PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)

# The simulated TPU is a PJRT plugin like any other. With its name, it is no module to Python.
file(GLOB simulator_sources CONFIGURE_DEPENDS csrc/simulator/*.cpp)
add_library(simulator MODULE ${simulator_sources} csrc/base/error.cpp csrc/base/type.cpp)
target_compile_options(simulator PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
target_link_libraries(simulator PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(simulator PROPERTIES PREFIX "" SUFFIX .pjrt.so)
add_dependencies(_C simulator)

file(CONFIGURE OUTPUT _built_for.py CONTENT "TORCH_VERSION = \"${torch_version}\"\n")
install(TARGETS _C simulator DESTINATION torch_tpu)
install(FILES ${PROJECT_BINARY_DIR}/_built_for.py DESTINATION torch_tpu)

if(SYSTOLE_UNIT_TESTS)
  find_package(doctest REQUIRED)
  file(GLOB tests CONFIGURE_DEPENDS tests/unit/*.cpp)
  add_executable(unit_tests ${tests})
  set_property(SOURCE tests/unit/kernels_test.cpp PROPERTY COMPILE_OPTIONS -Wno-psabi)
  # It is its own PJRT plugin.
  set_target_properties(unit_tests PROPERTIES ENABLE_EXPORTS ON)
  target_link_libraries(unit_tests PRIVATE runtime lowering doctest::doctest ${CMAKE_DL_LIBS})
endif()
