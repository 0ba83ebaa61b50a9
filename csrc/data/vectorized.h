// What the hot loops need to know of the processor.
#pragma once

#include <cstddef>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

// Compiles a function twice, and picks one when the library is loaded. Unlike -march=native, this
// keeps a cached shim safe to share between machines.
#if defined(__x86_64__) && defined(__GLIBC__)
#define TS_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define TS_VECTORIZED
#endif

namespace torchshim {

constexpr size_t kCacheLine = 64;

[[gnu::always_inline]] inline void copy_line(char *to, const char *from) {
  typedef char Half __attribute__((vector_size(kCacheLine / 2), aligned(1), may_alias));
  reinterpret_cast<Half *>(to)[0] = reinterpret_cast<const Half *>(from)[0];
  reinterpret_cast<Half *>(to)[1] = reinterpret_cast<const Half *>(from)[1];
}

// Writes an aligned line without first reading what it held.
[[gnu::always_inline]] inline void copy_line_uncached(char *to, const char *from) {
#ifdef __SSE2__
#pragma GCC unroll 4
  for (size_t i = 0; i < kCacheLine / sizeof(__m128i); ++i) {
    _mm_stream_si128(reinterpret_cast<__m128i *>(to) + i,
                     _mm_loadu_si128(reinterpret_cast<const __m128i *>(from) + i));
  }
#else
  copy_line(to, from);
#endif
}

// Until this is called, other threads may not see the lines that copy_line_uncached wrote.
[[gnu::always_inline]] inline void finish_uncached_copies() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

} // namespace torchshim
