// The arguments of index_select_cat and its gradient. The op selects rows from several sources, and
// joins them into one flat vector.
#pragma once

namespace tf_fused::index_select_cat {

// In the place of each source the gradient op takes an empty tensor of shape [0, *source.shape].
// It needs only the shape, and this way a graph can free the source after the forward pass.
enum Inputs { kSources, kIndices, kUpstream, kSourceShapes = kSources };
enum Outputs { kOutput };
enum Gradients { kDSources };

}  // namespace tf_fused::index_select_cat
