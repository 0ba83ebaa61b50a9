// The inner loops of the image pass: a rectangle of one channel, from its source to the batch.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace torchshim {

// Each line of the output reads evenly spaced pixels of one line of the source.
struct Rectangle {
  const char *source;   // the first pixel that is read, if it were in line 0
  const int32_t *lines; // of the source, for each line of the output; negative ones are skipped
  int64_t line_stride, pixel_stride; // in bytes
  size_t height, width;
  char *out;
  size_t out_width; // in pixels
  int64_t ahead;    // from this image to one that is read soon, in bytes
};

// What ToTensor and Normalize compute for a byte: (byte * (high + low) - mean) / deviation.
struct Formula {
  float high, low, mean, deviation;
};

// Whether this processor can use the formula, and it reproduces all 256 table entries bit for bit.
bool gives_table(const Formula &formula, const float *table);

// Returns false if the processor lacks AVX2, or the rectangle is too narrow or has an unsupported
// stride.
bool compute_pixels(const Rectangle &rectangle, const Formula &formula);
// For a source of bytes, and a table of 256 items.
void look_up_pixels(const Rectangle &rectangle, const char *table, size_t item_bytes);
void copy_pixels(const Rectangle &rectangle, size_t item_bytes);

using Pattern = std::array<char, 32>; // one item, repeated

// Fills `bytes` from `first` on in each line. It may fill more of a line, up to a pattern's size.
void fill_lines(char *out, size_t lines, size_t line_bytes, size_t first, size_t bytes,
                const Pattern &pattern);

} // namespace torchshim
