# Adds this folder's sources to ggml-cuda.
if(NOT GGML_VERSION_MAJOR EQUAL 1)
  message(FATAL_ERROR "This patch of qgemv's is for ggml 1.x. Take it out with `git apply -R`.")
endif()

get_filename_component(QGEMV_FOLDER "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
file(GLOB QGEMV_HOST "${QGEMV_FOLDER}/llama/*.cpp")
file(GLOB QGEMV_CUDA "${QGEMV_FOLDER}/llama/*.cu")
file(GLOB QGEMV_INSTANCES "${QGEMV_FOLDER}/instances/*.cu")
target_sources(ggml-cuda PRIVATE ${QGEMV_HOST} ${QGEMV_CUDA} ${QGEMV_INSTANCES})
set_property(SOURCE ${QGEMV_HOST} ${QGEMV_CUDA} PROPERTY INCLUDE_DIRECTORIES "${QGEMV_FOLDER}")

# A user's headers take the place of qgemv's, in the kernel alone.
set_property(SOURCE ${QGEMV_INSTANCES}
             PROPERTY INCLUDE_DIRECTORIES "${QGEMV_FOLDER}/user" "${QGEMV_FOLDER}")

# The arithmetic that the kernels are checked and timed with, in place of ggml's -use_fast_math.
set_property(SOURCE ${QGEMV_INSTANCES} PROPERTY COMPILE_OPTIONS
             --ftz=false --prec-div=true --prec-sqrt=true
             -Xcompiler=-Wno-missing-declarations -Xcompiler=-Wno-missing-noreturn
             -Xcompiler=-Wno-unused-parameter)

# nvcc gives unnamed namespaces a name, and the host compiler then misses declarations.
set_property(SOURCE ${QGEMV_CUDA} PROPERTY COMPILE_OPTIONS -Xcompiler=-Wno-missing-declarations)
