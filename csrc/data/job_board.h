// Where workers post their jobs, so that the training loop can help with the one that it waits for.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>

#include "dataset.h"

namespace torchshim {

// Torch's threads spin between operators. If they occupy every core, a worker only slows a fast
// loop down. So workers leave their jobs to the loop for as long as it keeps asking for them.
template <typename Job> class JobBoard {
public:
  // Called by a worker. On return, the job is done. Here and below, `work` takes pieces of the job
  // until none is left, and does not throw.
  template <typename Work> void post(const Span &span, Job &job, Work &&work) {
    std::unique_lock lock(mutex_);
    const auto post = posts_.emplace(posts_.end(), Place(span.pass, span.first), job);
    furthest_ = std::max(furthest_, post->place);
    posted_.notify_one();
    while (post->state != kHelped && Clock::now() < reserved_until_) {
      const auto deadline = reserved_until_; // which may move during the wait
      post->helped.wait_until(lock, deadline);
    }
    if (post->state != kHelped) {
      lock.unlock();
      work(job);
      lock.lock();
    }
    post->helped.wait(lock, [&] { return post->state != kHelping; });
    posts_.erase(post);
  }

  // Called by the loop. With `reserve`, workers leave the next jobs to the loop too.
  template <typename Work> void help(size_t pass, size_t first, bool reserve, Work &&work) {
    const Place place(pass, first);
    std::unique_lock lock(mutex_);
    if (reserve) {
      reserved_until_ = Clock::now() + kReservation;
      posted_.wait_for(lock, kReservation, [&] { return furthest_ >= place; });
    }
    const auto post = std::ranges::find(posts_, place, &Post::place);
    if (post != posts_.end()) {
      post->state = kHelping;
      lock.unlock();
      work(post->job);
      lock.lock();
      post->state = kHelped;
      post->helped.notify_one();
    }
  }

private:
  using Clock = std::chrono::steady_clock;
  using Place = std::pair<size_t, size_t>; // the pass, and the job's first row in it
  static constexpr std::chrono::milliseconds kReservation{2};
  enum State { kOpen, kHelping, kHelped };

  struct Post {
    Post(Place place, Job &job) : place(place), job(job) {}
    const Place place;
    Job &job;
    State state = kOpen;
    std::condition_variable helped;
  };

  std::mutex mutex_;
  std::condition_variable posted_;
  std::list<Post> posts_;
  Place furthest_;
  Clock::time_point reserved_until_;
};

} // namespace torchshim
