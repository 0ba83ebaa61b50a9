// libtorch's StatelessDataLoader, in steps short enough for Python to notice Ctrl-C between them.
#include "jobs.h"
#include "options.h"
#include "workarounds/loader_queue.h"

using namespace torchshim;
using namespace std::chrono_literals;

namespace {

constexpr auto kWaitSlice = 50ms;
constexpr auto kCloseWait = 2s;

using Engine = RestartableLoader<JobDataset, JobSampler>;

// What Python was last sent.
struct Delivery {
  // Ctrl-C may arrive before Python has stored a reply, or inside the dataset. So Python says how
  // many batches it has received, and whether a failure was an interruption.
  bool was_lost(size_t received, bool interrupted) const {
    return failed ? interrupted : span.order && received != batches_done;
  }

  void remember(const std::optional<Batches> &job) {
    span = job ? job->span : Span();
    failed = job && job->error;
  }

  size_t batches_done = 0;
  Span span;
  bool failed = false;
};

} // namespace

struct ts_loader : Handle {
  ts_loader(std::shared_ptr<Control> shared, std::unique_ptr<Engine> made,
            std::shared_ptr<SharedSampler> rows, const Batching &batching)
      : Handle(Kind::DistributedRandomTensorDataLoader, made.get()), control(std::move(shared)),
        engine(std::move(made)), sampler(std::move(rows)), batching(batching) {}

  ~ts_loader() override {
    ++control->pass;
    if (lost_workers()) {
      engine.release(); // joining threads that exist only in the parent would hang
    } else if (is_loading_for(*control) || !wait_for_jobs(*control, kCloseWait)) {
      std::thread([stuck = std::move(engine)] {}).detach();
    }
  }

  bool lost_workers() const { return control->has_workers && forks != fork_depth(); }

  std::unique_lock<std::mutex> enter() {
    if (lost_workers()) {
      fail(TS_CLOSED_ERROR, "the loader's workers did not survive fork(): make the loader in the "
                            "child process, or use workers=0");
    }
    if (is_loading_for(*control)) {
      fail(TS_VALUE_ERROR, "a dataset cannot use the loader that is reading it");
    }
    return std::unique_lock(mutex);
  }

  // Returns false while a batch of an earlier pass is still being loaded.
  bool start_prefetching() {
    try {
      engine->discard_results();
    } catch (const c10::Error &) {
      return false;
    }
    engine->begin();
    prefetching = true;
    return true;
  }

  // Returns false if neither a job nor the end of the pass came in time.
  bool wait_for_next_job(std::optional<Batches> &job) {
    if (!prefetching && !start_prefetching()) {
      return false;
    }
    control->remaining.reader->help_load(control->pass,
                                         delivery.batches_done * control->batch_size);
    try {
      job = engine->next();
    } catch (const c10::Error &) {
      return false;
    }
    delivery.batches_done += job ? job->count : 0;
    return true;
  }

  const std::shared_ptr<Control> control;
  std::unique_ptr<Engine> engine;
  const std::shared_ptr<SharedSampler> sampler;
  const Batching batching;
  std::shared_ptr<const BatchReader> reader; // of the next pass
  const unsigned forks = fork_depth();
  std::mutex mutex;
  bool prefetching = false;
  bool joined = false;
  Delivery delivery;
};

namespace {

void require_workers(const ts_loader &loader) {
  if (loader.joined) {
    fail(TS_CLOSED_ERROR, "the loader was joined, which stops it for good: make a new one");
  }
}

// The rows of a pass. `size` is the dataset's length as Python sees it now.
std::shared_ptr<const Order> order_of_pass(ts_loader &loader, size_t epoch, size_t position,
                                           size_t size) {
  std::lock_guard lock(loader.sampler->mutex);
  const size_t rows = std::min(size, loader.reader->max_rows());
  if (loader.sampler->size != rows) {
    fail(TS_VALUE_ERROR, "the sampler covers ", loader.sampler->size, " rows, but the dataset has ",
         rows);
  }
  return loader.sampler->order(epoch, position);
}

std::optional<c10::Stream> stream_in(Cell cell) {
  if (cell.tag() == TS_NONE) {
    return std::nullopt;
  }
  const std::vector<Cell> numbers = cell.items();
  return c10::Stream::unpack3(numbers[0].integer(), numbers[1].integer(),
                              c10::DeviceType(numbers[2].integer()));
}

// Without a job, the pass has ended.
void deliver(Reply &reply, Delivery &delivery, std::optional<Batches> job) {
  if (job && !job->error) {
    try {
      job->span.reader->complete(*job);
    } catch (const std::exception &) {
      job->error = std::current_exception();
    }
  }
  delivery.remember(job);
  if (delivery.failed) {
    std::rethrow_exception(job->error);
  }
  reply.open(TS_TUPLE, 2).add(delivery.batches_done);
  if (job) {
    job->write(reply);
  } else {
    reply.open(TS_LIST, 0);
  }
}

} // namespace

ts_new ts_loader_new(ts_dataset *dataset, ts_sampler *sampler, ts_options *resolved, int with_mask,
                     int pin_memory) {
  return guarded([&] {
    torch::data::DataLoaderOptions options = deref(resolved).get();
    options.timeout(
        std::min<std::chrono::milliseconds>(options.timeout().value_or(kWaitSlice), kWaitSlice));
    auto control = new_control();
    control->batch_size = options.batch_size();
    control->has_workers = options.workers() > 0;
    const Batching batching{options.batch_size(), options.workers(), *options.max_jobs(),
                            with_mask != 0, pin_memory != 0};
    auto reader = deref(dataset).reader(batching);
    const std::shared_ptr<SharedSampler> rows = deref(sampler).shared;
    auto engine = std::make_unique<Engine>(JobDataset(control), JobSampler(control), options);
    auto loader = std::make_unique<ts_loader>(control, std::move(engine), rows, batching);
    loader->reader = std::move(reader);
    return loader;
  });
}

// Takes effect with the next pass.
ts_status ts_loader_set_dataset(ts_loader *handle, ts_dataset *dataset) {
  return guarded([&] {
    ts_loader &loader = deref(handle);
    const auto lock = loader.enter();
    loader.reader = deref(dataset).reader(loader.batching);
  });
}

// Returns the pass's number. `stream` is None, or the three numbers of a torch.Stream for workers.
ts_status ts_loader_begin(ts_loader *handle, size_t epoch, size_t position, size_t size,
                          ts_request stream) {
  return guarded([&] {
    ts_loader &loader = deref(handle);
    const auto lock = loader.enter();
    require_workers(loader);
    std::shared_ptr<const Order> order = order_of_pass(loader, epoch, position, size);
    const size_t batch_size = loader.control->batch_size;
    const size_t dropped = loader.engine->options().drop_last ? order->length % batch_size : 0;
    const size_t rows = order->length - dropped;
    const size_t pass = ++loader.control->pass;
    loader.control->remaining = {
        std::move(order), pass, 0, rows, loader.reader, at::GradMode::is_enabled(),
        stream_in(stream)};
    loader.delivery = {};
    loader.prefetching = false;
    loader.start_prefetching();
    return pass;
  });
}

// Returns (batches done, next batches), with no batches at the end, or None if it has to wait.
ts_reply ts_loader_next(ts_loader *handle, size_t pass, size_t received, int interrupted) {
  return replying([&](Reply &reply) {
    ts_loader &loader = deref(handle);
    const auto lock = loader.enter();
    require_workers(loader);
    if (pass != loader.control->pass) {
      fail(TS_CLOSED_ERROR, "a newer pass over this loader has replaced this one");
    }
    Delivery &delivery = loader.delivery;
    if (delivery.was_lost(received, interrupted)) {
      deliver(reply, delivery, load_job(*loader.control, delivery.span));
    } else if (std::optional<Batches> job; loader.wait_for_next_job(job)) {
      deliver(reply, delivery, std::move(job));
    } else {
      delivery.remember(std::nullopt);
      reply.none();
    }
  });
}

// Returns whether the workers have ended; if not, a batch is still being loaded.
ts_status ts_loader_join(ts_loader *handle) {
  return guarded([&] {
    ts_loader &loader = deref(handle);
    const auto lock = loader.enter();
    loader.joined = true;
    ++loader.control->pass;
    if (!wait_for_jobs(*loader.control, kWaitSlice)) {
      return false;
    }
    loader.engine->join();
    return true;
  });
}
