// Values that are costly to make, each made once however many threads ask.
#pragma once

#include <map>
#include <mutex>

namespace onepass {

/// `Pointer` is a pointer or a driver handle, and is never null once made.
template <typename Key, typename Pointer>
class Memo {
 public:
  /// Threads that want the same key wait for one `make()`, and other keys are not held up. If
  /// `make` throws, the next caller tries again.
  template <typename Make>
  Pointer get(const Key& key, const Make& make) {
    Slot& slot = slot_of(key);
    const std::scoped_lock lock(slot.mutex);
    if (slot.value == nullptr) slot.value = make();
    return slot.value;
  }

 private:
  struct Slot {
    std::mutex mutex;
    Pointer value = nullptr;
  };

  Slot& slot_of(const Key& key) {
    const std::scoped_lock lock(mutex_);
    return slots_[key];  // Elements keep their addresses when the map grows.
  }

  std::mutex mutex_;
  std::map<Key, Slot> slots_;
};

}  // namespace onepass
