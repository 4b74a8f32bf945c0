//! llama.cpp's MUL_MAT, from the ggml libraries of a user's build.
