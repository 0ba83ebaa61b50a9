#include "image_kernels.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "vectorized.h"

namespace torchshim {
namespace {

// Calls `work` with a value of the unsigned type of that size.
template <typename Work> void with_item(size_t bytes, const Work &work) {
  bytes == 1   ? work(uint8_t())
  : bytes == 2 ? work(uint16_t())
  : bytes == 4 ? work(uint32_t())
               : work(uint64_t());
}

template <typename Item> Item load(const char *address) {
  Item item;
  std::memcpy(&item, address, sizeof(Item));
  return item;
}

template <typename Item, typename Value> void map_pixels(const Rectangle area, Value value_at) {
  for (size_t y = 0; y < area.height; ++y) {
    if (area.lines[y] < 0) {
      continue;
    }
    const char *from = area.source + area.lines[y] * area.line_stride;
    __builtin_prefetch(from + area.ahead, 0, 2);
    Item *to = reinterpret_cast<Item *>(area.out) + y * area.out_width;
#pragma GCC unroll 4
    for (size_t x = 0; x < area.width; ++x, from += area.pixel_stride) {
      to[x] = value_at(from);
    }
  }
}

#ifdef __x86_64__

constexpr int64_t kPixels = 8;

// Eight pixels at a time. `Stride` is 1 for a plane, and 3 for interleaved RGB.
template <int64_t Stride, bool IsNormalized>
[[gnu::target("avx2,fma")]] void compute_lines(const Rectangle area, const Formula formula) {
  // Each half of the register gets 16 bytes with its four pixels in them, and no byte is read that
  // does not lie between two of the eight.
  constexpr int64_t kSecondLoad = Stride == 1 ? 0 : 7 * Stride + 1 - 16;
  const bool is_flipped = area.pixel_stride < 0;
  const int64_t lowest = is_flipped ? -7 * Stride : 0;
  const int64_t loads[2] = {is_flipped ? kSecondLoad : 0, is_flipped ? 0 : kSecondLoad};
  alignas(32) uint32_t picks[kPixels];
  for (int64_t lane = 0; lane < kPixels; ++lane) {
    picks[lane] = 0x80808000u | (lane * area.pixel_stride - lowest - loads[lane / 4]);
  }
  const __m256i pick = _mm256_load_si256(reinterpret_cast<const __m256i *>(picks));
  const __m256 high = _mm256_set1_ps(formula.high), low = _mm256_set1_ps(formula.low),
               mean = _mm256_set1_ps(formula.mean), deviation = _mm256_set1_ps(formula.deviation);
  const int64_t last = area.width - kPixels;
  for (size_t y = 0; y < area.height; ++y) {
    if (area.lines[y] < 0) {
      continue;
    }
    const char *line = area.source + area.lines[y] * area.line_stride + lowest;
    float *to = reinterpret_cast<float *>(area.out) + y * area.out_width;
    for (int64_t block = 0; block < last + kPixels; block += kPixels) {
      const int64_t x = std::min(block, last); // the last block overlaps the one before it
      const char *from = line + x * area.pixel_stride;
      __builtin_prefetch(from + area.ahead, 0, 2);
      __m256i bytes;
      if constexpr (Stride == 1) {
        bytes = _mm256_set1_epi64x(load<int64_t>(from));
      } else {
        bytes = _mm256_loadu2_m128i(reinterpret_cast<const __m128i *>(from + loads[1]),
                                    reinterpret_cast<const __m128i *>(from + loads[0]));
      }
      __m256 values = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, pick));
      values = _mm256_fmadd_ps(values, high, _mm256_mul_ps(values, low));
      if constexpr (IsNormalized) {
        values = _mm256_div_ps(_mm256_sub_ps(values, mean), deviation);
      }
      _mm256_storeu_ps(to + x, values);
    }
  }
}

#endif

} // namespace

bool compute_pixels([[maybe_unused]] const Rectangle &area,
                    [[maybe_unused]] const Formula &formula) {
#ifdef __x86_64__
  static const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const int64_t stride = std::abs(area.pixel_stride);
  if (has_avx2 && area.width >= kPixels && (stride == 1 || stride == 3)) {
    const bool is_normalized = formula.mean != 0 || formula.deviation != 1;
    const auto plain = stride == 1 ? compute_lines<1, false> : compute_lines<3, false>;
    const auto normalized = stride == 1 ? compute_lines<1, true> : compute_lines<3, true>;
    (is_normalized ? normalized : plain)(area, formula);
    return true;
  }
#endif
  return false;
}

bool gives_table(const Formula &formula, const float *table) {
  uint8_t bytes[256];
  float values[256];
  std::iota(bytes, bytes + 256, 0);
  const int32_t line = 0;
  const Rectangle all{reinterpret_cast<char *>(bytes),  &line, 0, 1, 1, 256,
                      reinterpret_cast<char *>(values), 256,   0};
  return compute_pixels(all, formula) && std::memcmp(values, table, sizeof(values)) == 0;
}

void look_up_pixels(const Rectangle &area, const char *table, size_t item_bytes) {
  with_item(item_bytes, [&]<typename Item>(Item) {
    map_pixels<Item>(area, [table](const char *pixel) {
      return load<Item>(table + uint8_t(*pixel) * sizeof(Item));
    });
  });
}

void copy_pixels(const Rectangle &area, size_t item_bytes) {
  with_item(item_bytes, [&]<typename Item>(Item) {
    map_pixels<Item>(area, [](const char *pixel) { return load<Item>(pixel); });
  });
}

TS_VECTORIZED void fill_lines(char *out, size_t lines, size_t line_bytes, size_t first,
                              size_t bytes, const Pattern &pattern) {
  const Pattern block = pattern;
  if (line_bytes < block.size()) {
    for (size_t y = 0; y < lines; ++y) {
      std::memcpy(out + y * line_bytes + first, block.data(), bytes);
    }
    return;
  }
  for (size_t offset = first; offset < first + bytes; offset += block.size()) {
    char *to = out + std::min(offset, line_bytes - block.size());
    for (size_t y = 0; y < lines; ++y, to += line_bytes) {
      std::memcpy(to, block.data(), block.size());
    }
  }
}

} // namespace torchshim
