// A loadable back end for base.c. With SCORE it is one variant of several.

const char *ggml_version(void);

void *ggml_backend_init(void) { return (void *)ggml_version(); }
void *ggml_threadpool_new(void) { return (void *)ggml_version(); }
void ggml_threadpool_pause(void) {}
void ggml_backend_cpu_set_threadpool(void) {}
void ggml_backend_cpu_set_n_threads(void) {}

#ifdef SCORE
int ggml_backend_score(void) { return SCORE; }
#endif
