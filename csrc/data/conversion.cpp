#include "conversion.h"

#include "core.h"
#include "vectorized.h"

namespace torchshim {
namespace {

// At -O2, compilers vectorize only a loop whose length they know.
constexpr size_t kBlock = 32;

template <typename From, typename To>
[[gnu::always_inline]] inline void convert_each(const From *__restrict from, To *__restrict to,
                                                size_t count) {
  for (size_t i = 0; i < count; ++i) {
    to[i] = static_cast<To>(from[i]);
  }
}

template <typename From, typename To>
[[gnu::always_inline]] inline void convert(const char *source, char *target, size_t count) {
  const auto *from = reinterpret_cast<const From *>(source);
  auto *to = reinterpret_cast<To *>(target);
  for (; count >= kBlock; count -= kBlock, from += kBlock, to += kBlock) {
    convert_each(from, to, kBlock);
  }
  convert_each(from, to, count);
}

// clang-format off
#define TS_FROM_INTEGERS(_, to, To)                                                              \
  _(Byte, uint8_t, to, To) _(Char, int8_t, to, To) _(Short, int16_t, to, To)                     \
  _(UInt16, uint16_t, to, To) _(Int, int32_t, to, To) _(UInt32, uint32_t, to, To)
#define TS_CONVERSIONS(_)                                                                        \
  TS_FROM_INTEGERS(_, Long, int64_t) TS_FROM_INTEGERS(_, Float, float)                           \
  TS_FROM_INTEGERS(_, Double, double) _(Long, int64_t, Float, float)                             \
  _(Long, int64_t, Double, double) _(Float, float, Double, double) _(Double, double, Float, float)
// clang-format on

// Clang cannot clone a template for several processors, so each has a plain function.
#define TS_DEFINE(from, From, to, To)                                                              \
  TS_VECTORIZED void from##_to_##to(const char *source, char *target, size_t count) {              \
    convert<From, To>(source, target, count);                                                      \
  }
TS_CONVERSIONS(TS_DEFINE)

} // namespace

Conversion conversion(c10::ScalarType source, c10::ScalarType target) {
#define TS_CHOOSE(from, From, to, To)                                                              \
  if (source == c10::ScalarType::from && target == c10::ScalarType::to) {                          \
    return from##_to_##to;                                                                         \
  }
  TS_CONVERSIONS(TS_CHOOSE)
  fail(TS_TYPE_ERROR, "the gather cannot convert ", source, " to ", target);
}

} // namespace torchshim
