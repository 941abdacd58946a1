cmake_minimum_required(VERSION 3.26...3.30)
project(kvguard LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)

set(sources module.cpp plan.cpp geometry.cpp access_order.cpp layer_order.cpp locate.cpp isa.cpp
  isa_portable.cpp engine/bindings.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sources isa_avx2.cpp isa_avx512.cpp)
  set_source_files_properties(csrc/isa_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(csrc/isa_avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mf16c")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND sources isa_neon.cpp)
endif()
list(TRANSFORM sources PREPEND csrc/)

# With nanobind's backend in a package of its own, one build serves every Python from 3.10.
nanobind_add_module(_native NOMINSIZE BACKEND_MODULE nanobind_backend ${sources})
target_compile_features(_native PRIVATE cxx_std_17)
# Wide vectors never cross a translation unit by value, so the ABI warning does not apply.
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-psabi)
# So that float loops vectorise, and round alike on every instruction set.
target_compile_options(_native PRIVATE -fno-trapping-math -fno-math-errno -ffp-contract=off -fopenmp-simd)
option(KVGUARD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
if(KVGUARD_SANITIZE)
  target_compile_options(_native PRIVATE -O1 -g1 -fno-inline -fsanitize=address,undefined
    -fno-sanitize-recover=all)
  target_link_options(_native PRIVATE -fsanitize=address,undefined)
endif()
target_link_libraries(_native PRIVATE Threads::Threads $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
install(TARGETS _native LIBRARY DESTINATION kvguard/kernels)
