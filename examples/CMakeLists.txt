add_executable(example_rms_norm rms_norm.c)
target_link_libraries(example_rms_norm PRIVATE lathe lathe_cuda_headers ${CMAKE_DL_LIBS} m)
