// libtorch's StatelessDataLoader, in steps short enough for Python to notice Ctrl-C between them.
#include <pthread.h>
#include <torch/data/datasets/base.h>

#include <atomic>

#include "dataset.h"
#include "options.h"
#include "workarounds/loader_queue.h"
#include "workarounds/worker_threads.h"

namespace torchshim {

using namespace std::chrono_literals;

constexpr auto kWaitSlice = 50ms;
constexpr auto kCloseWait = 2s;

// Shared by a loader and its workers.
struct Control {
  std::shared_ptr<const BatchReader> reader;
  size_t batch_size = 0;
  bool has_workers = false;
  std::atomic<size_t> pass = 0; // a job of any other pass is skipped
  std::atomic<int> running = 0;
  Span remaining;
};

namespace {

std::atomic<bool> exiting = false;
std::atomic<int> running_jobs = 0;
thread_local const Control *loading_for = nullptr;

bool wait_for_zero(const std::atomic<int> &count, std::chrono::milliseconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (count > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(200us);
  }
  return count <= 0;
}

Batches load_job(Control &control, const Span &span) {
  Batches batches;
  batches.span = span;
  batches.count = (span.count + control.batch_size - 1) / control.batch_size;
  const Control *outer = std::exchange(loading_for, &control);
  ++control.running, ++running_jobs;
  try {
    if (exiting) {
      fail(TS_CLOSED_ERROR, "the interpreter is shutting down");
    }
    if (span.pass == control.pass) {
      control.reader->load(span, batches);
    }
  } catch (const std::exception &) {
    batches.error = std::current_exception();
  }
  --control.running, --running_jobs;
  loading_for = outer;
  return batches;
}

} // namespace

struct JobDataset : torch::data::datasets::BatchDataset<JobDataset, Batches, Span> {
  explicit JobDataset(std::shared_ptr<Control> shared) : control(std::move(shared)) {}

  Batches get_batch(Span span) override {
    if (control->has_workers) {
      at::GradMode::set_enabled(span.grad_mode);
      // With more OpenMP threads than cores, the training step's own threads would keep sleeping.
      run_operators_on_one_thread();
    }
    return load_job(*control, span);
  }

  std::optional<size_t> size() const override { return std::nullopt; }

  std::shared_ptr<Control> control;
};

// The loader's sampler is private, so this one deals out whatever pass the control holds.
struct JobSampler : torch::data::samplers::Sampler<Span> {
  explicit JobSampler(std::shared_ptr<Control> shared) : control(std::move(shared)) {}

  std::optional<Span> next(size_t batch_size) override {
    Span &remaining = control->remaining;
    if (remaining.count == 0) {
      return std::nullopt;
    }
    Span job = remaining;
    job.count = std::min(remaining.count, batch_size * control->reader->batches_per_job());
    remaining.first += job.count;
    remaining.count -= job.count;
    return job;
  }

  void reset(std::optional<size_t> = std::nullopt) override {}
  void save(torch::serialize::OutputArchive &) const override { refuse_archive(); }
  void load(torch::serialize::InputArchive &) override { refuse_archive(); }
  [[noreturn]] static void refuse_archive() {
    fail(TS_TORCH_ERROR, "use the loader's state_dict()");
  }

  std::shared_ptr<Control> control;
};

using Engine = RestartableLoader<JobDataset, JobSampler>;

// What Python was last sent.
struct Delivery {
  size_t batches_done = 0;
  Span span;
  bool failed = false;
};

} // namespace torchshim

using namespace torchshim;

struct ts_loader : Handle {
  ts_loader(std::shared_ptr<Control> shared, std::unique_ptr<Engine> made,
            std::shared_ptr<SharedSampler> rows)
      : Handle(Kind::DistributedRandomTensorDataLoader, made.get()), control(std::move(shared)),
        engine(std::move(made)), sampler(std::move(rows)) {}

  ~ts_loader() override {
    ++control->pass;
    if (lost_workers()) {
      engine.release(); // joining threads that exist only in the parent would hang
    } else if (loading_for == control.get() || !wait_for_zero(control->running, kCloseWait)) {
      std::thread([stuck = std::move(engine)] {}).detach();
    }
  }

  bool lost_workers() const { return control->has_workers && forks != fork_depth(); }

  std::unique_lock<std::mutex> enter() {
    if (lost_workers()) {
      fail(TS_CLOSED_ERROR, "the loader's workers did not survive fork(): make the loader in the "
                            "child process, or use workers=0");
    }
    if (loading_for == control.get()) {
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
    return prefetching = true;
  }

  // Returns false if neither a job nor the end of the pass came in time.
  bool wait_for_job(std::optional<Batches> &batches) {
    if (!prefetching && !start_prefetching()) {
      return false;
    }
    control->reader->help_load(control->pass, delivery.batches_done * control->batch_size);
    try {
      batches = engine->next();
    } catch (const c10::Error &) {
      return false;
    }
    return true;
  }

  const std::shared_ptr<Control> control;
  std::unique_ptr<Engine> engine;
  const std::shared_ptr<SharedSampler> sampler;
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

void write_batches(Reply &reply, Batches &batches) {
  reply.open(TS_LIST, batches.count);
  if (batches.object) {
    reply.add(std::move(batches.object));
    return;
  }
  const size_t width = batches.tensors.size() / batches.count;
  for (size_t i = 0; i < batches.tensors.size(); ++i) {
    if (i % width == 0) {
      reply.open(TS_TUPLE, width);
    }
    reply.add(std::move(batches.tensors[i]));
  }
}

} // namespace

ts_new ts_loader_new(ts_dataset *dataset, ts_sampler *sampler, ts_options *resolved, int with_mask,
                     int pin_memory) {
  return guarded([&] {
    static const int registered = pthread_atfork(nullptr, nullptr, [] { running_jobs = 0; });
    (void)registered;
    torch::data::DataLoaderOptions options = deref(resolved).get();
    options.timeout(
        std::min<std::chrono::milliseconds>(options.timeout().value_or(kWaitSlice), kWaitSlice));
    auto control = std::make_shared<Control>();
    control->batch_size = options.batch_size();
    control->has_workers = options.workers() > 0;
    control->reader = deref(dataset).reader({options.batch_size(), options.workers(),
                                             *options.max_jobs(), with_mask != 0, pin_memory != 0});
    const std::shared_ptr<SharedSampler> rows = deref(sampler).shared;
    auto engine = std::make_unique<Engine>(JobDataset(control), JobSampler(control), options);
    return std::make_unique<ts_loader>(control, std::move(engine), rows);
  });
}

// Returns (pass, batches).
ts_reply ts_loader_begin(ts_loader *handle, size_t epoch, size_t position, size_t size) {
  return replying([&](Reply &reply) {
    ts_loader &loader = deref(handle);
    const auto lock = loader.enter();
    require_workers(loader);
    std::shared_ptr<const Order> order;
    {
      std::lock_guard sampler_lock(loader.sampler->mutex);
      size = std::min(size, loader.control->reader->max_rows());
      if (loader.sampler->size != size) {
        fail(TS_VALUE_ERROR, "the sampler covers ", loader.sampler->size,
             " rows, but the dataset has ", size);
      }
      order = loader.sampler->order(epoch, position);
    }
    const size_t batch_size = loader.control->batch_size;
    const size_t rows =
        order->length - (loader.engine->options().drop_last ? order->length % batch_size : 0);
    const size_t pass = ++loader.control->pass;
    loader.control->remaining = {std::move(order), pass, 0, rows, at::GradMode::is_enabled()};
    loader.delivery = {};
    loader.prefetching = false;
    loader.start_prefetching();
    reply.tuple(pass, (rows + batch_size - 1) / batch_size);
  });
}

// Returns (batches done, next batches), with no batches at the end, or None if it has to wait.
//
// Ctrl-C may strike before Python has stored a reply, or inside the dataset. So Python says how
// many batches it has `received` and whether it was `interrupted`, and a job that was lost is read
// again.
ts_reply ts_loader_next(ts_loader *handle, size_t pass, size_t received, int interrupted) {
  return replying([&](Reply &reply) {
    ts_loader &loader = deref(handle);
    const auto lock = loader.enter();
    require_workers(loader);
    if (pass != loader.control->pass) {
      fail(TS_CLOSED_ERROR, "a newer pass over this loader has replaced this one");
    }
    Delivery &last = loader.delivery;
    std::optional<Batches> batches;
    if (last.failed ? interrupted : received != last.batches_done && last.span.order) {
      batches = load_job(*loader.control, last.span);
    } else if (loader.wait_for_job(batches)) {
      last.batches_done += batches ? batches->count : 0;
    } else {
      last.failed = false, last.span = {};
      reply.none();
      return;
    }
    last.span = batches ? batches->span : Span();
    last.failed = batches && batches->error;
    if (last.failed) {
      std::rethrow_exception(batches->error);
    }
    reply.open(TS_TUPLE, 2).add(last.batches_done);
    batches ? write_batches(reply, *batches) : void(reply.open(TS_LIST, 0));
  });
}

// Returns whether the workers have ended; if not, a batch is still being loaded.
ts_status ts_loader_join(ts_loader *handle) {
  return guarded([&] {
    ts_loader &loader = deref(handle);
    const auto lock = loader.enter();
    loader.joined = true;
    ++loader.control->pass;
    if (!wait_for_zero(loader.control->running, kWaitSlice)) {
      return false;
    }
    loader.engine->join();
    return true;
  });
}

// A worker that is inside Python when the interpreter finalizes may abort the process.
ts_status ts_loaders_stop(int wait_ms) {
  exiting = true;
  return wait_for_zero(running_jobs, std::chrono::milliseconds(wait_ms));
}
