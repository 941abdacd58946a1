cmake_minimum_required(VERSION 3.18...3.30)
project(kvguard LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(sources module.cpp plan.cpp geometry.cpp route.cpp company.cpp locate.cpp isa.cpp isa_portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sources isa_avx2.cpp isa_avx512.cpp)
  set_source_files_properties(csrc/isa_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2")
  set_source_files_properties(csrc/isa_avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw")
endif()
list(TRANSFORM sources PREPEND csrc/)

nanobind_add_module(_native NOMINSIZE ${sources})
target_compile_features(_native PRIVATE cxx_std_17)
# Wide vectors never cross a translation unit by value, so the ABI warning does not apply.
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-psabi)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION kvguard/kernels)
