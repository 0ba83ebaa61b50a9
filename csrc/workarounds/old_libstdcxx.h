// g++ 12 gave condition_variable::wait a new symbol version, GLIBCXX_3.4.30, which systems that run
// torch may lack. Every libstdc++ still has the old one, which differs only in that a thread cannot
// be cancelled inside it.
#pragma once

#include <condition_variable>

#if _GLIBCXX_RELEASE >= 12
#define TS_WAIT_SYMBOL "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"
__asm__(".symver " TS_WAIT_SYMBOL "," TS_WAIT_SYMBOL "@GLIBCXX_3.4.11");
#undef TS_WAIT_SYMBOL
#endif
