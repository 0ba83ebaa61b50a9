// Compiles a function twice, and picks one when the library is loaded. Unlike -march=native, this
// keeps a cached shim safe to share between machines.
#pragma once

#if defined(__x86_64__) && defined(__GLIBC__)
#define TS_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define TS_VECTORIZED
#endif
