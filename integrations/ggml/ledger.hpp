// Which attention ops were served, and why the others were left to ggml.
#pragma once

#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>
#include <string>

namespace onepass::ggml {

/// It reports when it ends, on stderr, since llama.cpp's tools hide ggml's log by default.
class Ledger {
 public:
  /// `where` is such as "the CPU".
  explicit Ledger(const char* where) : where_(where) {}
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;

  ~Ledger() {
    std::fprintf(stderr, "onepass: served %lld attention ops on %s\n", served(), where_);
    for (const auto& [reason, count] : declined_) {
      std::fprintf(stderr, "onepass: left %lld to ggml: %s\n", count, reason.c_str());
    }
  }

  [[nodiscard]] long long served() const { return served_; }
  void note_served() { ++served_; }

  void note_declined(const std::string& reason) {
    const std::scoped_lock lock(mutex_);
    ++declined_[reason];
  }

 private:
  const char* where_;
  std::atomic<long long> served_ = 0;
  std::mutex mutex_;
  std::map<std::string, long long> declined_;
};

}  // namespace onepass::ggml
