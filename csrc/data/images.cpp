// Gathers, pads, crops, flips, converts and normalizes a batch of images in one pass.
#include <numeric>

#include "buffers.h"
#include "cells.h"
#include "image_kernels.h"
#include "pieces.h"
#include "vectorized.h"
#include "workarounds/torch_threads.h"

using namespace torchshim;

namespace torchshim::images {

constexpr size_t kMinImageBytesPerThread = 64 << 10;
constexpr size_t kMaxPrefetchBytes = 16 << 10;
constexpr size_t kSpareBatches = 4;
constexpr int32_t kPadding = -1;

// One transform along one axis. `size` is the axis's length before it.
struct Step {
  ts_image_step kind;
  int32_t size, amount, draw;

  // Turns places in its result into places in its input.
  void trace_back(std::vector<int32_t> &places, const uint32_t *draws) const {
    const auto move = [&](auto to) {
      for (int32_t &place : places) {
        place = place == kPadding ? kPadding : to(place);
      }
    };
    const int32_t last = size - 1;
    if (kind == TS_RANDOM_FLIP) {
      // torch.rand keeps the low 24 bits of its word.
      if (int32_t(draws[draw] & 0xFFFFFF) < amount) {
        move([last](int32_t place) { return last - place; });
      }
    } else if (kind == TS_RANDOM_CROP) {
      move([start = int32_t(draws[draw] % amount)](int32_t place) { return place + start; });
    } else {
      move([this, last](int32_t place) {
        place += amount;
        return place >= 0 && place <= last ? place : outside(place);
      });
    }
  }

  int32_t outside(int32_t place) const {
    const int32_t edge = place < 0 ? 0 : size - 1, outwards = place < 0 ? -1 : 1;
    const int32_t mirrored = 2 * edge - place + (kind == TS_PAD_SYMMETRIC ? outwards : 0);
    return kind == TS_PAD_CONSTANT ? kPadding
           : kind == TS_PAD_EDGE   ? edge
                                   : std::clamp(mirrored, 0, size - 1);
  }
};

struct Axis {
  // The cell is (its length in the batch, its stride in the source, its steps).
  explicit Axis(Cell cell) {
    const std::vector<Cell> fields = cell.items();
    length = fields[0].integer(), stride = fields[1].integer();
    for (Cell step : fields[2]) {
      const std::vector<Cell> numbers = step.items();
      steps.push_back({ts_image_step(numbers[0].integer()), int32_t(numbers[1].integer()),
                       int32_t(numbers[2].integer()), int32_t(numbers[3].integer())});
    }
  }

  // For each place in the batch, the place in the source.
  void sources(std::vector<int32_t> &places, const uint32_t *draws) const {
    places.resize(length);
    std::iota(places.begin(), places.end(), 0);
    std::for_each(steps.rbegin(), steps.rend(),
                  [&](const Step &step) { step.trace_back(places, draws); });
  }

  int64_t length, stride;
  std::vector<Step> steps;
};

struct Channel {
  // The cell is (its offset in the source, its padding, its table or None, its formula or None).
  Channel(Cell cell, size_t item_bytes) {
    const std::vector<Cell> fields = cell.items();
    offset = fields[0].integer();
    padding.assign(fields[1].pointer<const char>(), item_bytes);
    if (fields[2].tag() != TS_NONE) {
      table.assign(fields[2].pointer<const char>(), 256 * item_bytes);
    }
    if (fields[3].tag() != TS_NONE) {
      const std::vector<Cell> terms = fields[3].items();
      const double scale = terms[0].real();
      const Formula guess{float(scale), float(scale - float(scale)), float(terms[1].real()),
                          float(terms[2].real())};
      if (gives_table(guess, fields[2].pointer<const float>())) {
        formula = guess;
      }
    }
  }

  int64_t offset;
  std::string padding, table;
  std::optional<Formula> formula;
};

} // namespace torchshim::images

using namespace torchshim::images;

struct ts_images : Handle {
  explicit ts_images(const std::vector<Cell> &fields)
      : Handle(Kind::ImagePass, this), dtype(fields[0].dtype()),
        item_bytes(c10::elementSize(dtype)), source_bytes(fields[1].integer()), down(fields[2]),
        across(fields[3]), height(down.length), width(across.length) {
    for (Cell cell : fields[4]) {
      channels.emplace_back(cell, item_bytes);
    }
    image_bytes = channels.size() * height * width * item_bytes;
    if (down.steps.empty() && across.steps.empty() && down.stride == width * across.stride) {
      down.length = 1, across.length = height * width; // one long line is quicker
    }
    pool = std::make_shared<BufferPool>(fields[5].integer() * image_bytes, kSpareBatches);
  }

  // Neighbouring columns of the output that read neighbouring ones of the source, or are padding.
  struct Run {
    size_t first, count;
    int32_t source, direction;
  };

  struct Scratch {
    std::vector<int32_t> lines, columns;
    std::vector<Run> runs;
  };

  void place(Scratch &scratch, const uint32_t *draws) const {
    down.sources(scratch.lines, draws);
    across.sources(scratch.columns, draws);
    scratch.runs.clear();
    const std::vector<int32_t> &columns = scratch.columns;
    for (size_t first = 0, end; first < columns.size(); first = end) {
      const int32_t source = columns[first];
      const bool falls = source > 0 && first + 1 < columns.size() && columns[first + 1] < source;
      const int32_t direction = source == kPadding ? 0 : falls ? -1 : 1;
      const size_t limit = falls ? std::min(columns.size(), first + source + 1) : columns.size();
      for (end = first + 1; end < limit && columns[end] == columns[end - 1] + direction;) {
        ++end;
      }
      scratch.runs.push_back({first, end - first, source, direction});
    }
  }

  void write(const Scratch &scratch, const char *image, char *out) const {
    const size_t lines = down.length, columns = across.length;
    for (const Channel &channel : channels) {
      const char *padding = channel.padding.data();
      for (const Run &run : scratch.runs) {
        char *to = out + run.first * item_bytes;
        if (run.source == kPadding) {
          fill_pixels(to, lines, run.count, columns, padding, item_bytes);
          continue;
        }
        const Rectangle area{image + channel.offset + run.source * across.stride,
                             scratch.lines.data(),
                             down.stride,
                             run.direction * across.stride,
                             lines,
                             run.count,
                             to,
                             columns};
        if (channel.table.empty()) {
          copy_pixels(area, item_bytes);
        } else if (!channel.formula || !compute_pixels(area, *channel.formula)) {
          look_up_pixels(area, channel.table.data(), item_bytes);
        }
      }
      for (size_t y = 0; y < lines; ++y, out += columns * item_bytes) {
        if (scratch.lines[y] == kPadding) {
          fill_pixels(out, 1, columns, columns, padding, item_bytes);
        }
      }
    }
  }

  void prefetch(const char *image) const {
    for (size_t offset = 0; offset < std::min(source_bytes, kMaxPrefetchBytes);
         offset += kCacheLine) {
      __builtin_prefetch(image + offset, 0, 2);
    }
  }

  const c10::ScalarType dtype;
  const size_t item_bytes, source_bytes;
  Axis down, across;
  const int64_t height, width;
  std::vector<Channel> channels;
  size_t image_bytes;
  std::shared_ptr<BufferPool> pool;
};

// The request is (dtype, bytes of a source image, both axes, the channels, the largest batch).
ts_new ts_images_new(ts_request request) {
  return guarded([&] { return std::make_unique<ts_images>(Cell(request).items()); });
}

// `draws` has `draws_per_row` random words for each of the rows.
ts_reply ts_images_read(ts_images *handle, uintptr_t source, int64_t stride, size_t size,
                        const char *row_bytes, size_t count, void *draws, size_t draws_per_row) {
  return replying([&](Reply &reply) {
    const ts_images &pass = deref(handle);
    const auto *rows = reinterpret_cast<const int64_t *>(row_bytes);
    if (std::any_of(rows, rows + count, [&](uint64_t row) { return row >= size; })) {
      fail(TS_INDEX_ERROR, "an index is out of range for ", size, " images");
    }
    const int64_t shape[] = {int64_t(count), int64_t(pass.channels.size()), pass.height,
                             pass.width};
    at::TensorBase batch = pass.pool->tensor(shape, pass.dtype, count * pass.image_bytes);
    char *out = static_cast<char *>(batch.data_ptr());
    const auto image = [&](size_t i) {
      return reinterpret_cast<const char *>(source) + rows[std::min(i, count - 1)] * stride;
    };
    const size_t threads =
        std::clamp<size_t>(count * pass.image_bytes / kMinImageBytesPerThread, 1, usable_threads());
    Pieces pieces(count, pass.image_bytes, count, threads);
    on_torch_threads(threads, [&](size_t thread) {
      ts_images::Scratch scratch;
      pieces.take(thread, threads, [&](size_t first, size_t length) {
        for (size_t i = first; i < first + length; ++i) {
          pass.prefetch(image(i + 2));
          if (draws_per_row > 0 || scratch.runs.empty()) {
            pass.place(scratch, static_cast<const uint32_t *>(draws) + i * draws_per_row);
          }
          pass.write(scratch, image(i), out + i * pass.image_bytes);
        }
      });
    });
    reply.add(std::move(batch));
  });
}
