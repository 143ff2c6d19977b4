#include "cc/core/cpu/routes.h"

#include <iterator>

namespace tf_fused::cpu {
namespace {

#define TF_FUSED_NAME_ROUTE(name, text) text,
constexpr const char* kNames[] = {TF_FUSED_FOR_EACH_ROUTE(TF_FUSED_NAME_ROUTE) nullptr};
static_assert(std::size(kNames) <= 64 + 1, "routes_taken has one bit for each route");

}  // namespace

std::atomic<uint64_t> routes_taken{0};

const char* NameOf(Route route) { return kNames[static_cast<int>(route)]; }

// Plain C, so that tests can ask the library that TensorFlow has loaded as they ask any other.
extern "C" {
// The list ends with null.
[[gnu::visibility("default")]] const char* const* TfFusedRouteNames() { return kNames; }
[[gnu::visibility("default")]] uint64_t TfFusedTakeRoutes() { return routes_taken.exchange(0); }
}

}  // namespace tf_fused::cpu
