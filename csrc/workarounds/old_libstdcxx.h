// A newer g++ calls functions that the libstdc++ of an older system lacks, though torch runs there.
// This header avoids those calls, so the shim needs no newer libstdc++ than torch does.
#pragma once

#include <cxxabi.h>

#include <exception>

// g++ 12 moved condition_variable::wait to GLIBCXX_3.4.30. Every libstdc++ still has the old
// version, which differs only in that a thread cannot be cancelled inside it.
__asm__(".symver _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE,"
        "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE@GLIBCXX_3.4.11");

// C++20 spells stringbuf's `str() const` as `str() const &`, which is in GLIBCXX_3.4.29.
__asm__(".symver _ZNKRSt7__cxx1115basic_stringbufIcSt11char_traitsIcESaIcEE3strEv,"
        "_ZNKSt7__cxx1115basic_stringbufIcSt11char_traitsIcESaIcEE3strEv@GLIBCXX_3.4.21");

// g++ 14 calls this, of CXXABI_1.3.15, when an exception leaves a noexcept function.
#if __GNUC__ >= 14
extern "C" [[gnu::weak, noreturn]] void __cxa_call_terminate(void *exception) noexcept {
  __cxxabiv1::__cxa_begin_catch(exception);
  std::terminate();
}
#endif
