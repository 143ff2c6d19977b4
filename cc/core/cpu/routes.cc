// Keeps the record of which routes have run, and lets tests read it.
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

// These are plain C functions, so that tests can call them in any build of the library, including
// the one that TensorFlow has loaded.
extern "C" {
// Returns the names of all routes, followed by a null pointer.
[[gnu::visibility("default")]] const char* const* TfFusedRouteNames() { return kNames; }
// Returns routes_taken, and clears it.
[[gnu::visibility("default")]] uint64_t TfFusedTakeRoutes() { return routes_taken.exchange(0); }
}

}  // namespace tf_fused::cpu
