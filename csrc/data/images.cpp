// Gathers, pads, crops, flips, converts and normalizes a batch of images in one pass.
#include <numeric>

#include "buffers.h"
#include "cells.h"
#include "image_kernels.h"
#include "pieces.h"
#include "workarounds/torch_threads.h"

using namespace torchshim;

namespace torchshim::images {

constexpr size_t kMinImageBytesPerThread = 64 << 10;
constexpr size_t kMaxListedPlaces = 8192;
constexpr size_t kSpareBatches = 4;
constexpr int32_t kPadding = -1;

// One transform along one axis. `size` is the axis's length before it.
struct Step {
  ts_image_step kind;
  int32_t size, amount, draw;

  size_t outcomes() const {
    return kind == TS_RANDOM_CROP ? amount : kind == TS_RANDOM_FLIP ? 2 : 1;
  }

  // The outcome that torch.randint or torch.rand would give for these random words. torch.rand uses
  // the low 24 bits of its word.
  int32_t outcome(const uint32_t *draws) const {
    return kind == TS_RANDOM_CROP   ? draws[draw] % amount
           : kind == TS_RANDOM_FLIP ? int32_t(draws[draw] & 0xFFFFFF) < amount
                                    : 0;
  }

  // Maps a position in the step's output to the position in its input.
  int32_t source_of(int32_t place, int32_t outcome) const {
    if (kind == TS_RANDOM_FLIP) {
      return outcome ? size - 1 - place : place;
    }
    place += kind == TS_RANDOM_CROP ? outcome : amount;
    return place >= 0 && place < size ? place : outside(place);
  }

  int32_t outside(int32_t place) const {
    const int32_t edge = place < 0 ? 0 : size - 1, outwards = place < 0 ? -1 : 1;
    const int32_t mirrored = 2 * edge - place + (kind == TS_PAD_SYMMETRIC ? outwards : 0);
    return kind == TS_PAD_CONSTANT ? kPadding
           : kind == TS_PAD_EDGE   ? edge
                                   : std::clamp(mirrored, 0, size - 1);
  }
};

// Consecutive output positions that read consecutive source positions, or are all padding.
struct Run {
  size_t first, count;
  int32_t source, direction;
};

// For one axis of one image, the source position of each output position.
struct Placement {
  std::vector<int32_t> sources;
  std::vector<Run> runs, padding;

  void find_runs() {
    runs.clear(), padding.clear();
    for (size_t first = 0, end; first < sources.size(); first = end) {
      const int32_t source = sources[first];
      const bool falls = source > 0 && first + 1 < sources.size() && sources[first + 1] < source;
      const int32_t direction = source == kPadding ? 0 : falls ? -1 : 1;
      const size_t limit = falls ? std::min(sources.size(), first + source + 1) : sources.size();
      for (end = first + 1; end < limit && sources[end] == sources[end - 1] + direction;) {
        ++end;
      }
      (source == kPadding ? padding : runs).push_back({first, end - first, source, direction});
    }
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

  // Precomputes all placements if there are few. For a small image, computing one would take a
  // third of the time.
  void list_placements() {
    double count = 1;
    for (const Step &step : steps) {
      count *= step.outcomes();
    }
    listed.resize(count == 1 || count * length <= kMaxListedPlaces ? size_t(count) : 0);
    for (size_t number = 0; number < listed.size(); ++number) {
      size_t rest = number;
      place(listed[number], [&](const Step &step) {
        return std::exchange(rest, rest / step.outcomes()) % step.outcomes();
      });
    }
  }

  const Placement &placement(const uint32_t *draws, Placement &spare) const {
    if (listed.empty()) {
      place(spare, [&](const Step &step) { return step.outcome(draws); });
      return spare;
    }
    size_t number = 0;
    for (const Step &step : steps) {
      number = number * step.outcomes() + step.outcome(draws);
    }
    return listed[number];
  }

  // Calls `outcome_of` for the steps from the last to the first.
  template <typename Outcome> void place(Placement &placement, Outcome outcome_of) const {
    placement.sources.resize(length);
    std::iota(placement.sources.begin(), placement.sources.end(), 0);
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      const int32_t outcome = outcome_of(*step);
      for (int32_t &source : placement.sources) {
        source = source == kPadding ? kPadding : step->source_of(source, outcome);
      }
    }
    placement.find_runs();
  }

  int64_t length, stride;
  std::vector<Step> steps;
  std::vector<Placement> listed;
};

struct Channel {
  // The cell is (its offset in the source, its padding, its table or None, its formula or None).
  Channel(Cell cell, size_t item_bytes) {
    const std::vector<Cell> fields = cell.items();
    offset = fields[0].integer();
    for (size_t i = 0; i < padding.size(); ++i) {
      padding[i] = fields[1].pointer<const char>()[i % item_bytes];
    }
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
  Pattern padding;
  std::string table;
  std::optional<Formula> formula;
};

} // namespace torchshim::images

using namespace torchshim::images;

struct ts_images : Handle {
  explicit ts_images(const std::vector<Cell> &fields)
      : Handle(Kind::ImagePass, this), dtype(fields[0].dtype()),
        item_bytes(c10::elementSize(dtype)), down(fields[1]), across(fields[2]),
        height(down.length), width(across.length) {
    for (Cell cell : fields[3]) {
      channels.emplace_back(cell, item_bytes);
    }
    image_bytes = channels.size() * height * width * item_bytes;
    if (down.steps.empty() && across.steps.empty() && down.stride == width * across.stride) {
      down.length = 1, across.length = height * width; // one long line is quicker
    }
    down.list_placements(), across.list_placements();
    pool = std::make_shared<BufferPool>(fields[4].integer() * image_bytes, kSpareBatches);
  }

  void write(const Placement &lines, const Placement &columns, const char *image, int64_t ahead,
             char *out) const {
    const size_t line_bytes = across.length * item_bytes;
    for (const Channel &channel : channels) {
      // The padding comes first, so that it may spill into what is written after it.
      for (const Run &run : columns.padding) {
        fill_lines(out, down.length, line_bytes, run.first * item_bytes, run.count * item_bytes,
                   channel.padding);
      }
      for (const Run &run : lines.padding) {
        fill_lines(out + run.first * line_bytes, 1, run.count * line_bytes, 0,
                   run.count * line_bytes, channel.padding);
      }
      for (const Run &run : columns.runs) {
        const Rectangle area{.source = image + channel.offset + run.source * across.stride,
                             .lines = lines.sources.data(),
                             .line_stride = down.stride,
                             .pixel_stride = run.direction * across.stride,
                             .height = size_t(down.length),
                             .width = run.count,
                             .out = out + run.first * item_bytes,
                             .out_width = size_t(across.length),
                             .ahead = ahead};
        if (channel.table.empty()) {
          copy_pixels(area, item_bytes);
        } else if (!channel.formula || !compute_pixels(area, *channel.formula)) {
          look_up_pixels(area, channel.table.data(), item_bytes);
        }
      }
      out += down.length * line_bytes;
    }
  }

  const c10::ScalarType dtype;
  const size_t item_bytes;
  Axis down, across;
  const int64_t height, width;
  std::vector<Channel> channels;
  size_t image_bytes;
  std::shared_ptr<BufferPool> pool;
};

// The request is (dtype, both axes, the channels, the largest batch).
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
      Placement lines, columns;
      pieces.take(thread, threads, [&](size_t first, size_t length) {
        for (size_t i = first; i < first + length; ++i) {
          const uint32_t *own = static_cast<const uint32_t *>(draws) + i * draws_per_row;
          pass.write(pass.down.placement(own, lines), pass.across.placement(own, columns), image(i),
                     image(i + 2) - image(i), out + i * pass.image_bytes);
        }
      });
    });
    reply.add(std::move(batch));
  });
}
