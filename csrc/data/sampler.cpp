// libtorch's DistributedRandomSampler, and the members that every sampler has.
#include "sampler.h"

using namespace torchshim;

namespace {

using torch::data::samplers::DistributedRandomSampler;

// With more than twice as many ranks as rows, libtorch pads with indices past the end.
std::vector<size_t> wrapped(std::vector<size_t> indices, size_t size) {
  for (size_t &index : indices) {
    index = index < size ? index : index % size;
  }
  return indices;
}

struct ListedOrder final : Order {
  ListedOrder(std::shared_ptr<const std::vector<size_t>> all, size_t skipped)
      : all(std::move(all)), skipped(std::min(skipped, this->all->size())) {
    length = unpadded_length = this->all->size() - this->skipped;
  }

  void fill(size_t first, size_t count, int64_t *rows) const override {
    std::copy_n(all->begin() + skipped + first, count, rows);
  }

  const std::shared_ptr<const std::vector<size_t>> all;
  const size_t skipped;
};

class RandomSampler final : public SharedSampler {
public:
  RandomSampler(size_t rows, size_t replicas, size_t rank, bool allow_duplicates)
      : sampler_(rows, replicas, rank, allow_duplicates), replicas_(replicas),
        allow_duplicates_(allow_duplicates) {
    size = rows;
  }

  DistributedRandomSampler &sampler() override { return sampler_; }
  size_t length() const override {
    return (size + (allow_duplicates_ ? replicas_ - 1 : 0)) / replicas_;
  }
  size_t index() const override { return sampler_.index(); }

  std::shared_ptr<const Order> order(size_t epoch, size_t position) override {
    if (!listed_ || listed_for_ != std::pair(epoch, size)) {
      // A copy does the shuffling, which leaves the user's cursor where it is.
      DistributedRandomSampler shuffler(sampler_);
      shuffler.set_epoch(epoch);
      shuffler.reset();
      listed_ = std::make_shared<const std::vector<size_t>>(
          wrapped(shuffler.next(length()).value_or(std::vector<size_t>()), size));
      listed_for_ = {epoch, size};
    }
    return std::make_shared<ListedOrder>(listed_, position / replicas_);
  }

private:
  DistributedRandomSampler sampler_;
  const size_t replicas_;
  const bool allow_duplicates_;
  std::shared_ptr<const std::vector<size_t>> listed_;
  std::pair<size_t, size_t> listed_for_;
};

template <typename Body> auto locked(ts_sampler *handle, Body &&body) {
  SharedSampler &shared = *deref(handle).shared;
  std::lock_guard lock(shared.mutex);
  return body(shared);
}

ts_status figure(ts_sampler *handle, size_t (*read)(SharedSampler &)) {
  return guarded([&] { return locked(handle, read); });
}

void apply_epoch(SharedSampler &shared) {
  if (std::exchange(shared.needs_reset, false)) {
    shared.sampler().reset(std::nullopt);
  }
}

} // namespace

ts_new ts_sampler_new_random(size_t size, size_t replicas, size_t rank, int allow_duplicates) {
  return guarded([&] {
    return std::make_unique<ts_sampler>(
        Kind::DistributedRandomSampler,
        std::make_shared<RandomSampler>(size, replicas, rank, allow_duplicates));
  });
}

ts_status ts_sampler_size(ts_sampler *handle) {
  return figure(handle, [](SharedSampler &shared) { return shared.size; });
}

ts_status ts_sampler_length(ts_sampler *handle) {
  return figure(handle, [](SharedSampler &shared) { return shared.length(); });
}

ts_status ts_sampler_index(ts_sampler *handle) {
  return figure(handle, [](SharedSampler &shared) {
    apply_epoch(shared);
    return shared.index();
  });
}

ts_status ts_sampler_epoch(ts_sampler *handle) {
  return figure(handle, [](SharedSampler &shared) { return shared.sampler().epoch(); });
}

ts_status ts_sampler_set_epoch(ts_sampler *handle, size_t epoch) {
  return guarded([&] {
    locked(handle, [&](SharedSampler &shared) {
      shared.sampler().set_epoch(epoch);
      shared.needs_reset = true;
    });
  });
}

ts_status ts_sampler_reset(ts_sampler *handle, size_t size) {
  return guarded([&] {
    locked(handle, [&](SharedSampler &shared) {
      try {
        shared.sampler().reset(size);
      } catch (const std::bad_alloc &) {
        shared.sampler().reset(shared.size); // libtorch took the new size before it allocated
        throw;
      }
      shared.size = size;
      shared.needs_reset = false;
    });
  });
}

ts_reply ts_sampler_next(ts_sampler *handle, size_t batch_size) {
  return replying([&](Reply &reply) {
    locked(handle, [&](SharedSampler &shared) {
      apply_epoch(shared);
      auto indices = shared.sampler().next(std::min(batch_size, shared.length()));
      indices ? reply.all(TS_LIST, wrapped(std::move(*indices), shared.size)) : reply.none();
    });
  });
}

ts_reply ts_sampler_slice(ts_sampler *handle, size_t epoch, size_t position, size_t first,
                          size_t count) {
  return replying([&](Reply &reply) {
    const auto order =
        locked(handle, [&](SharedSampler &shared) { return shared.order(epoch, position); });
    std::vector<int64_t> rows(std::min(count, order->length - std::min(first, order->length)));
    if (!rows.empty()) {
      order->fill(first, rows.size(), rows.data());
    }
    reply.all(TS_LIST, rows);
  });
}
