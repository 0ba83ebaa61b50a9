// ElasticSampler: one global order, which the ranks take turns to read.
//
// Rank r of n reads positions r, r + n, r + 2n and so on. After any step the ranks together have
// therefore read a prefix, and its length is all that another number of ranks needs to go on.
#include <torch/serialize/archive.h>

#include "permutation.h"
#include "sampler.h"
#include "weights.h"

using namespace torchshim;

namespace {

struct Sharding {
  size_t replicas;
  size_t rank;
  std::optional<uint64_t> seed; // none for the rows' own order
  ts_remainder remainder;
  std::shared_ptr<const Weights> weights; // with them, the order is drawn with replacement

  size_t real_share(size_t rows) const { return rows / replicas + (rank < rows % replicas); }
  size_t share(size_t rows) const {
    return remainder == TS_UNEVEN ? real_share(rows)
                                  : rows / replicas + (remainder == TS_PAD && rows % replicas != 0);
  }
};

class ElasticOrder final : public Order {
public:
  ElasticOrder(const Sharding &sharding, size_t size, size_t epoch, size_t position)
      : size_(size), first_(position + sharding.rank), step_(sharding.replicas), epoch_(epoch),
        seed_(sharding.seed.value_or(0)), weights_(sharding.weights) {
    const size_t left = size - std::min(position, size);
    length = sharding.share(left);
    unpadded_length = std::min(length, sharding.real_share(left));
    if (sharding.seed && !weights_) {
      shuffle_.emplace(size, *sharding.seed, epoch);
    }
  }

  void fill(size_t first, size_t count, int64_t *rows) const override {
    for (size_t i = 0, position = first_ + first * step_; i < count; ++i, position += step_) {
      rows[i] = position;
    }
    if (count > 0) {
      rows[count - 1] %= size_; // a rank's one padding row wraps around to the start of the order
    }
    if (shuffle_) {
      shuffle_->apply(rows, count);
    } else if (weights_) {
      weights_->apply(seed_, epoch_, rows, count);
    }
  }

private:
  const size_t size_, first_, step_, epoch_;
  const uint64_t seed_;
  const std::shared_ptr<const Weights> weights_;
  std::optional<Permutation> shuffle_;
};

class ElasticSampler final : public torch::data::samplers::DistributedSampler<>,
                             public SharedSampler {
public:
  ElasticSampler(size_t rows, const Sharding &sharding)
      : DistributedSampler(rows, sharding.replicas, sharding.rank), sharding_(sharding) {
    reset(rows);
  }

  void reset(std::optional<size_t> new_size) override {
    if (sharding_.weights && new_size.value_or(size_) != size_) {
      fail(TS_VALUE_ERROR, "a sampler with weights keeps its size: make a new one");
    }
    size = size_ = new_size.value_or(size_);
    order_ = order(epoch_, 0);
    taken_ = 0;
  }

  std::optional<std::vector<size_t>> next(size_t batch_size) override {
    std::vector<int64_t> rows(std::min(batch_size, order_->length - taken_));
    if (rows.empty()) {
      return std::nullopt;
    }
    order_->fill(taken_, rows.size(), rows.data());
    taken_ += rows.size();
    return std::vector<size_t>(rows.begin(), rows.end());
  }

  void save(torch::serialize::OutputArchive &archive) const override {
    archive.write("epoch", c10::IValue(int64_t(epoch_)));
    archive.write("taken", c10::IValue(int64_t(taken_)));
  }

  void load(torch::serialize::InputArchive &archive) override {
    c10::IValue epoch, taken;
    archive.read("epoch", epoch);
    archive.read("taken", taken);
    set_epoch(epoch.toInt());
    reset(std::nullopt);
    taken_ = std::min<size_t>(taken.toInt(), order_->length);
  }

  void set_ranks(size_t replicas, size_t rank) {
    num_replicas_ = sharding_.replicas = replicas;
    rank_ = sharding_.rank = rank;
    reset(std::nullopt);
  }

  DistributedSampler &sampler() override { return *this; }
  size_t length() const override { return sharding_.share(size_); }
  size_t index() const override { return rank_ * length() + taken_; }

  std::shared_ptr<const Order> order(size_t epoch, size_t position) override {
    return std::make_shared<ElasticOrder>(sharding_, size_, epoch, position);
  }

private:
  Sharding sharding_;
  std::shared_ptr<const Order> order_;
  size_t taken_ = 0;
};

} // namespace

// `weights` is null, or one double for each row.
ts_new ts_sampler_new_elastic(size_t size, size_t replicas, size_t rank, uint64_t seed, int shuffle,
                              ts_remainder remainder, const void *weights) {
  return guarded([&] {
    const Sharding sharding{
        replicas, rank, shuffle ? std::optional(seed) : std::nullopt, remainder,
        weights ? std::make_shared<Weights>(static_cast<const double *>(weights), size) : nullptr};
    return std::make_unique<ts_sampler>(Kind::ElasticSampler,
                                        std::make_shared<ElasticSampler>(size, sharding));
  });
}

ts_status ts_sampler_set_ranks(ts_sampler *elastic, size_t replicas, size_t rank) {
  return guarded([&] {
    auto &sampler = dynamic_cast<ElasticSampler &>(*deref(elastic).shared);
    std::lock_guard lock(sampler.mutex);
    sampler.set_ranks(replicas, rank);
  });
}
