// A plug-in that serves the attention of ggml's CPU back end.
//
// It adds no device: llama.cpp's default turns flash attention off if the op lands on a device
// other than its layer's. Instead it wraps the CPU's `graph_compute`, and for the length of a call
// puts a custom op in the place of each attention node. That runs on ggml's own threads, with no
// copy and no split of the graph.
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <exception>
#include <list>
#include <span>
#include <string_view>
#include <utility>

#include "attention_node.hpp"
#include "core/errors.hpp"
#include "crew.hpp"
#include "ledger.hpp"
#include "onepass/attention.hpp"
#include "vulkan_plugin.hpp"

namespace onepass::ggml {
namespace {

/// The functions of ggml's that are wrapped.
struct Originals {
  decltype(ggml_backend_device_i::init_backend) init_backend = nullptr;
  decltype(ggml_backend_reg_i::get_proc_address) get_proc_address = nullptr;
  std::atomic<decltype(ggml_backend_i::graph_compute)> graph_compute = nullptr;
} originals;

Ledger& ledger() {
  static Ledger instance("the CPU");
  return instance;
}

/// Takes one node's place in a graph for as long as it lives.
class StandIn {
 public:
  explicit StandIn(ggml_tensor*& place) : place_(place), node_(place), custom_(*place) {
    const ggml_custom_op_params op{.fun = compute, .n_tasks = GGML_N_TASKS_MAX, .userdata = this};
    custom_.op = GGML_OP_CUSTOM;
    std::memcpy(custom_.op_params, &op, sizeof op);
    place = &custom_;
  }
  StandIn(const StandIn&) = delete;
  StandIn& operator=(const StandIn&) = delete;
  ~StandIn() { place_ = node_; }

  [[nodiscard]] bool has_failed() const { return has_failed_; }

 private:
  static void compute(ggml_tensor* /*custom*/, int thread, int threads, void* context) {
    StandIn& self = *static_cast<StandIn*>(context);
    if (thread > 0) return self.crew_.follow(thread);
    try {
      // Read anew, since an earlier node may have written its indices.
      const AttentionNode node(*self.node_);
      attention(node.problem(), {.threads = threads, .pool = self.crew_.pool()});
      ledger().note_served();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "onepass: %s failed: %s\n", self.node_->name, error.what());
      self.has_failed_ = true;
    }
    self.crew_.dismiss();
  }

  ggml_tensor*& place_;
  ggml_tensor* node_;
  ggml_tensor custom_;
  Crew crew_;
  bool has_failed_ = false;
};

ggml_status graph_compute(ggml_backend_t backend, ggml_cgraph* graph) {
  std::list<StandIn> stand_ins;
  for (ggml_tensor*& node : std::span(graph->nodes, graph->n_nodes)) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT) continue;
    try {
      workspace_bytes(AttentionNode(*node).problem());
      stand_ins.emplace_back(node);
    } catch (const Error& error) {
      ledger().note_declined(error.what());
    }
  }
  const ggml_status status = originals.graph_compute.load()(backend, graph);
  return std::ranges::any_of(stand_ins, &StandIn::has_failed) ? GGML_STATUS_FAILED : status;
}

ggml_backend_t init_backend(ggml_backend_dev_t device, const char* parameters) {
  ggml_backend_t backend = originals.init_backend(device, parameters);
  if (backend == nullptr) return nullptr;
  originals.graph_compute = std::exchange(backend->iface.graph_compute, graph_compute);
  return backend;
}

constexpr const char* kSetUseReference = "ggml_backend_cpu_set_use_ref";

/// A back end that is asked for ggml's reference, as in `test-backend-ops`, must not give ours.
void set_use_reference(ggml_backend_t backend, bool is_wanted) {
  void* original = originals.get_proc_address(backend->device->reg, kSetUseReference);
  reinterpret_cast<decltype(&set_use_reference)>(original)(backend, is_wanted);
  if (const auto compute = originals.graph_compute.load()) {
    backend->iface.graph_compute = is_wanted ? compute : graph_compute;
  }
}

void* get_proc_address(ggml_backend_reg_t registry, const char* name) {
  if (std::string_view(name) != kSetUseReference) return originals.get_proc_address(registry, name);
  return reinterpret_cast<void*>(set_use_reference);
}

void wrap_cpu_device() {
  require_pinned_ggml();
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (cpu == nullptr) fail(ErrorCode::kUnavailable, "ggml's CPU back end must be loaded first");
  if (cpu->iface.init_backend == init_backend) return;  // llama.cpp loads its plug-ins repeatedly.
  originals.init_backend = std::exchange(cpu->iface.init_backend, init_backend);
  originals.get_proc_address = std::exchange(cpu->reg->iface.get_proc_address, get_proc_address);
  ledger();  // It reports even if no op comes.
}

}  // namespace
}  // namespace onepass::ggml

extern "C" [[gnu::visibility("default")]] long long onepass_served_ops() {
  return onepass::ggml::ledger().served();
}

extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg registry{
      .api_version = GGML_BACKEND_API_VERSION,
      .iface = {.get_name = [](ggml_backend_reg_t) { return "onepass"; },
                .get_device_count = [](ggml_backend_reg_t) -> std::size_t { return 0; }}};
  try {
    onepass::ggml::wrap_cpu_device();
    onepass::ggml::hook_vulkan_devices();
    return &registry;
  } catch (const onepass::Error& error) {
    std::fprintf(stderr, "onepass: not loaded: %s\n", error.what());
    return nullptr;
  }
}
