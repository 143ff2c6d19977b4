// Keeps the ops out of the clusters that XLA compiles unasked. A custom call gains nothing there,
// and on a GPU would fail on a size that depends on values, in a program that never asked for XLA.
#include "cc/tf/signature.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/graph/graph.h"

namespace tf_fused::tf {
namespace {

class DeclineAutoClustering final : public tensorflow::GraphOptimizationPass {
  absl::Status Run(const tensorflow::GraphOptimizationPassOptions& options) override {
    constexpr char kCompile[] = "_XlaCompile";
    if (!options.graph || !*options.graph) return absl::OkStatus();
    for (tensorflow::Node* node : (*options.graph)->op_nodes()) {
      if (FindOp(node->type_string()) && !node->attrs().Find(kCompile)) {
        node->AddAttr(kCompile, false);
      }
    }
    return absl::OkStatus();
  }
};

// Clustering is phase 10 of this group.
REGISTER_OPTIMIZATION(tensorflow::OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 0,
                      DeclineAutoClustering);

}  // namespace
}  // namespace tf_fused::tf
