// Preloaded, it makes ggml seem to be a release that the plug-in is not written for.
extern "C" const char* ggml_version() { return "0.12.0"; }
