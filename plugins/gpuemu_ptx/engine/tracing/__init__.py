"""A launch that logs each step of its threads, for `gpuemu explain`.

`tracer` compiles the logging in, native/tracing.cpp appends the entries, and `log` reads them as a trace.
"""
