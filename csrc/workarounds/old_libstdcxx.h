// A newer g++ calls functions that the libstdc++ of an older system lacks, though torch runs there.
// Without these two, the shim needs no newer one than torch does.
#pragma once

#include <cxxabi.h>

#include <condition_variable>
#include <exception>

// g++ 12 moved condition_variable::wait to GLIBCXX_3.4.30. Every libstdc++ still has the old
// version, which differs only in that a thread cannot be cancelled inside it.
#if _GLIBCXX_RELEASE >= 12
#define TS_WAIT_SYMBOL "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"
__asm__(".symver " TS_WAIT_SYMBOL "," TS_WAIT_SYMBOL "@GLIBCXX_3.4.11");
#undef TS_WAIT_SYMBOL
#endif

// g++ 14 calls this, of CXXABI_1.3.15, when an exception leaves a noexcept function.
#if __GNUC__ >= 14
extern "C" [[gnu::weak, noreturn]] void __cxa_call_terminate(void *exception) noexcept {
  __cxxabiv1::__cxa_begin_catch(exception);
  std::terminate();
}
#endif
