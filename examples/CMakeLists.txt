foreach(example rms_norm qwen3_next_layer)
  add_executable(example_${example} ${example}.c)
  target_link_libraries(example_${example} PRIVATE lathe lathe_cuda_headers ${CMAKE_DL_LIBS} m)
endforeach()
