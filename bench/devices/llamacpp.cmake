# Builds the parts of llama.cpp that bench uses, from the folder BENCH_SOURCE into the folder BENCH_PREFIX.
cmake_minimum_required(VERSION 3.18)
project(bench-llamacpp C CXX)

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
set(BUILD_SHARED_LIBS ON)
set(LLAMA_BUILD_COMMON ON)
set(LLAMA_BUILD_TOOLS ON)
set(LLAMA_OPENSSL OFF)
# The folder is moved once it is whole, so its files find each other by relative paths.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")
# Each library calls its own copies of C++ templates, and never the unoptimised ones below.
add_link_options(LINKER:-Bsymbolic-functions)
add_subdirectory(${BENCH_SOURCE} llama.cpp EXCLUDE_FROM_ALL)

# llama.cpp chooses its own folders for what it builds.
function(write_into_prefix folder)
    get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
    foreach(target IN LISTS targets)
        get_target_property(type ${target} TYPE)
        if(type MATCHES "EXECUTABLE|SHARED_LIBRARY|MODULE_LIBRARY")
            set_target_properties(${target} PROPERTIES
                LIBRARY_OUTPUT_DIRECTORY ${BENCH_PREFIX}/lib RUNTIME_OUTPUT_DIRECTORY ${BENCH_PREFIX}/bin)
        endif()
    endforeach()
    get_directory_property(folders DIRECTORY ${folder} SUBDIRECTORIES)
    foreach(inner IN LISTS folders)
        write_into_prefix(${inner})
    endforeach()
endfunction()
write_into_prefix(${BENCH_SOURCE})

# These only read the tools' options, and optimising them would take longer than all the rest.
target_compile_options(llama-common PRIVATE -O0)
target_compile_options(cpp-httplib PRIVATE -O0)

add_custom_target(parts ALL)
add_dependencies(parts llama-quantize llama-imatrix llama-bench)
file(COPY ${BENCH_SOURCE}/include/ ${BENCH_SOURCE}/ggml/include/ DESTINATION ${BENCH_PREFIX}/include)
