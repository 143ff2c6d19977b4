#include "cc/tests/examples.h"

#include <random>

#include "cc/core/ops/registry.h"

namespace tf_fused::testing {
namespace {

std::minstd_rand random_numbers;

template <class T>
T OneOf(std::initializer_list<T> choices) {
  return choices.begin()[random_numbers() % choices.size()];
}
bool Coin() { return random_numbers() % 2; }
bool Rarely() { return random_numbers() % 3 == 0; }
int64_t Few() { return random_numbers() % 30 ? OneOf({1, 2, 3}) : 0; }
int64_t Edge() { return random_numbers() % 30 ? OneOf({1, 3, 7, 8, 13, 16, 17, 33, 49, 65}) : 0; }
int64_t EdgeOrLong() { return Coin() ? Edge() : OneOf({129, 257, 530, 2100}); }
host::OwnedAttribute Text(const char* text) { return {0, {}, text}; }

Shape Broadcasting(Shape shape) {
  for (int64_t& size : shape) size = Coin() ? size : 1;
  return shape;
}

Example DrawAttention() {
  const bool long_keys = Coin();
  const int64_t queries = long_keys ? Edge() : EdgeOrLong() % 600;
  const int64_t keys = long_keys ? EdgeOrLong() : Edge();
  // From four on, entries that share a bias take turns with it.
  const int64_t batch = queries * keys < 5000 && Rarely() ? OneOf({4, 9}) : Few();
  const int64_t key_heads = OneOf({1, 2}), heads = key_heads * OneOf({1, 2});
  const int64_t size = Edge();
  const Shape logits = {batch, heads, queries, keys};
  Example example = {&kAttention,
                     &kAttentionGrad,
                     {{"query", {{{batch, queries, heads, size}}}},
                      {"key", {{{batch, keys, key_heads, size}}}},
                      {"value", {{{batch, keys, key_heads, Edge()}}}},
                      {"biases", {{Broadcasting(logits)}, {Broadcasting(logits)}}},
                      {"query_offset", {{{batch}, keys + 1}}},
                      {"seed", {{{2}, 1000}}}},
                     {{"causal", {Coin()}}, {"dropout_rate", Text(OneOf({"", "0.2"}))}}};
  if (Coin()) example.inputs["mask"] = {{Broadcasting(logits)}};
  if (Rarely())
    example.attributes["window"].integers = {Coin() ? -1 : Edge(), Coin() ? -1 : Edge()};
  if (Rarely()) example.attributes["soft_cap"] = Text("0.7");
  if (Rarely())
    example.inputs["relative_bias"] = {{Broadcasting({batch, heads}).Append({2 * Edge() + 1})}};
  if (Rarely()) example.inputs["sinks"] = {{{heads}}};
  if (Rarely()) {
    example.inputs["query_ids"] = {{Broadcasting({batch}).Append({queries}), 3}};
    example.inputs["key_ids"] = {{Broadcasting({batch}).Append({keys}), 2}};
  }
  if (Rarely()) {
    example.attributes["with_logsumexp"] = {true};
    example.inputs["dlogsumexp"] = {{{batch, queries, heads}}};
  }
  if (Rarely()) {
    example.inputs["ceiling"] = {{Shape()}};
    if (Coin()) example.inputs["hidden_biases"] = {{Broadcasting(logits)}, {Broadcasting(logits)}};
    if (Coin()) example.inputs["faint"] = {{Broadcasting(logits)}};
    if (Rarely()) example.inputs["query_mask"] = {{Broadcasting({batch}).Append({queries})}};
    example.attributes["hidden_adds"] = {Coin()};
    example.attributes["hidden_zeroes"] = {Coin()};
  }
  return example;
}

Example DrawQkvProjection() {
  const bool deep = Coin();
  const int64_t channels = deep ? EdgeOrLong() : Edge();
  Example example = {&kQkvProjection,
                     &kQkvProjectionGrad,
                     {{"x", {{{Few(), deep ? Edge() : EdgeOrLong(), channels}}}}},
                     {{"heads_first", {Coin()}}}};
  for (int i = 0; i < 3; ++i) {
    const Shape heads = {Few(), Edge()};
    example.inputs["kernels"].push_back({Shape{channels}.Append(heads)});
    if (Coin()) continue;
    example.inputs["biases"].push_back({heads});
    example.attributes["bias_owners"].integers.push_back(i);
  }
  return example;
}

Example DrawEinsum() {
  std::map<char, int64_t> sizes = {{'i', Edge()}, {'j', Edge()}, {'k', Edge()}, {'b', Few()}};
  sizes[OneOf({'i', 'j', 'k'})] = EdgeOrLong();
  if (Coin()) std::swap(sizes['b'], sizes[OneOf({'i', 'j', 'k'})]);
  // One in four is a long sum against a narrow b, which takes the dot tiles.
  const bool narrow = Coin() && Coin();
  if (narrow) sizes = {{'i', 32 + Edge()}, {'j', 1 + Few()}, {'k', 64 + Edge()}, {'b', Few()}};
  std::string terms[] = {"bik", "kjb", "ijb"};
  Example example = {&kEinsum, &kEinsumGrad, {}};
  for (int i = 0; i < 3; ++i) {
    if (i > 0 || !narrow) std::shuffle(terms[i].begin(), terms[i].end(), random_numbers);
    if (i == 2) break;
    Shape shape;
    for (char label : terms[i]) shape.push_back(sizes[label]);
    example.inputs[i ? "b" : "a"] = {{shape}};
  }
  example.attributes["equation"].text = terms[0] + "," + terms[1] + "->" + terms[2];
  return example;
}

// Three of every four blocks are kept; see Operand.
Example WithLayout(Example example, int64_t rows, int64_t columns, int64_t size) {
  example.inputs["block_mask"] = {{{rows, columns}}};
  example.attributes["block_size"] = {size};
  example.attributes["num_blocks"] = {rows * columns - rows * columns / 4};
  return example;
}

Example DrawBlockEinsum() {
  const int64_t rows = Few(), columns = 1 + Few(), size = Max(1, Edge()), batch = Few();
  const int64_t other = EdgeOrLong() % 600;
  Example example = WithLayout({&kBlockEinsum, &kBlockEinsumGrad, {}}, rows, columns, size);
  const Shape blocks = {batch, example.attributes["num_blocks"].integer, size, size};
  const bool sparse_result = Coin();
  example.inputs["a"] = {{sparse_result ? Shape{batch, rows * size, other} : blocks}};
  example.inputs["b"] = {{{other, columns * size}}};
  example.attributes["equation"] = Text(sparse_result ? "brt,tc->brc" : "brc,tc->btr");
  example.attributes["packed"] = {sparse_result ? 2 : 0};
  return example;
}

Example DrawBlockMethod() {
  const int64_t rows = Few(), columns = 1 + Few(), size = Max(1, Edge());
  const bool packs = Coin();
  Example example = WithLayout(
      {packs ? &kBlockPack : &kBlockSoftmax, packs ? &kBlockUnpack : &kBlockSoftmaxGrad, {}}, rows,
      columns, size);
  const Shape blocks = {2, example.attributes["num_blocks"].integer, size, size};
  example.inputs["dense"] = {{{2, rows * size, columns * size}}};
  example.inputs["blocks"] = {{blocks}};
  return example;
}

Example DrawScaledIndexAdd() {
  const int64_t rows = 1 + Edge(), kept = Edge(), middle = Few(), size = EdgeOrLong();
  Example example = {&kScaledIndexAdd,
                     &kScaledIndexAddGrad,
                     {{"input", {{{rows, middle, size}}}},
                      {"index", {{{kept}, rows}}},
                      {"source", {{{kept, middle, size}}}},
                      {"alpha", {Operand{}}}}};
  if (Coin()) example.inputs["scaling"] = {{{size}}};
  return example;
}

Example DrawIndexSelectCat() {
  Example example = {&kIndexSelectCat, &kIndexSelectCatGrad, {}};
  for (int i = 0; i < 3; ++i) {
    const int64_t rows = 1 + Edge();
    example.inputs["sources"].push_back({{rows, EdgeOrLong()}});
    example.inputs["indices"].push_back({{Edge()}, rows});
  }
  return example;
}

Example DrawAdditiveScores() {
  const int64_t batch = Few(), channels = EdgeOrLong();
  Example example = {&kAdditiveScores,
                     &kAdditiveScoresGrad,
                     {{"query", {{{batch, Edge() % 40, channels}}}},
                      {"keys", {{{batch, Edge() % 40, channels}}}},
                      {"weight", {{{channels}}}}}};
  if (Coin()) example.inputs["bias"] = {{{channels}}};
  return example;
}

// Fewer than some channels would leave a norm's gradient nothing but rounding.
Example DrawTriangleMultiplication() {
  const int64_t batch = Few(), residues = Edge() % 20, channels = 7 + Edge(), hidden = 7 + Edge();
  Example example = {&kTriangleMultiplication,
                     &kTriangleMultiplicationGrad,
                     {{"pair", {{{batch, residues, residues, channels}}}},
                      {"projections", {{{channels + 1, 4 * hidden + channels}}}},
                      {"output_map", {{{hidden + 1, channels}}}}},
                     {{"incoming", {Coin()}}}};
  if (Coin()) example.inputs["mask"] = {{{batch, residues, residues}}};
  return example;
}

Example DrawOuterProductMean() {
  const Shape tokens = {Few(), Edge() % 20, Edge()};
  const int64_t channels = 7 + Edge(), hidden = Edge() % 12;
  Example example = {&kOuterProductMean,
                     &kOuterProductMeanGrad,
                     {{"msa", {{tokens.Append({channels})}}},
                      {"projections", {{{channels + 1, 2 * hidden}}}},
                      {"output_map", {{{hidden * hidden + 1, Edge() % 20}}}}}};
  if (Coin()) example.inputs["mask"] = {{tokens}};
  return example;
}

Example DrawLinearCrossEntropy() {
  Shape tokens = {Few(), Edge()};
  int64_t channels = Edge(), words = 1 + Edge();
  const int longest = OneOf({0, 1, 2});
  (longest == 0 ? tokens[1] : longest == 1 ? channels : words) += EdgeOrLong() % 1100;
  const bool transposed = Coin(), reduces = Coin(), has_bias = Coin(), capped = Rarely();
  // The sum of drawn weights could cancel, so there is no mean of weights.
  const bool averages = reduces && Coin();
  Example example = {&kLinearCrossEntropy,
                     &kLinearCrossEntropyGrad,
                     {{"hidden", {{tokens.Append({channels})}}},
                      {"kernel", {{transposed ? Shape{words, channels} : Shape{channels, words}}}},
                      {"labels", {{tokens, words}}}},
                     {{"transpose_kernel", {transposed}},
                      {"soft_cap", Text(capped ? "3" : "")},
                      {"label_smoothing", Text(OneOf({"", "0.25"}))},
                      {"reduction", Text(averages  ? "mean"
                                         : reduces ? "sum"
                                                   : "none")},
                      // Under a cap, rounding would decide among the largest logits.
                      {"with_predictions", {!capped && Coin()}},
                      {"with_dhidden", {reduces && Coin()}},
                      {"with_dkernel", {reduces && Coin()}},
                      {"with_dbias", {reduces && has_bias && Coin()}}}};
  if (has_bias) example.inputs["bias"] = {{{words}}};
  if (!averages && Coin()) example.inputs["weights"] = {{Broadcasting(tokens)}};
  if (Coin()) example.attributes["ignore_label"].integers = {0};
  return example;
}

Example DrawExpertMatmul() {
  Shape slots = {Edge(), Few()};
  int64_t experts = OneOf({1, 2, 5, 19}), channels = Edge(), outputs = Edge();
  const int longest = OneOf({0, 1, 2});
  (longest == 0 ? slots[0] : longest == 1 ? channels : outputs) += EdgeOrLong() % 1060;
  const bool transposed = Coin();
  const Shape matrix = transposed ? Shape{outputs, channels} : Shape{channels, outputs};
  Example example = {&kExpertMatmul,
                     &kExpertMatmulGrad,
                     {{"x", {{{slots[0], Coin() ? 1 : slots[1], channels}}}},
                      {"kernels", {{Shape{experts + Coin()}.Append(matrix)}}},
                      {"index", {{slots, experts}}}},
                     {{"transpose_kernels", {transposed}}}};
  if (Coin()) example.inputs["biases"] = {{{example.inputs["kernels"][0].shape[0], outputs}}};
  return example;
}

// From a stream of its own, so that the other ops keep their examples.
template <Example (*draw)()>
Example DrawApart() {
  static std::minstd_rand own_numbers(2);
  std::swap(random_numbers, own_numbers);
  const Example example = draw();
  std::swap(random_numbers, own_numbers);
  return example;
}

}  // namespace

std::vector<Example> DrawExamples() {
  return {DrawAttention(),
          DrawQkvProjection(),
          DrawEinsum(),
          DrawEinsum(),
          DrawBlockEinsum(),
          DrawBlockMethod(),
          DrawScaledIndexAdd(),
          DrawIndexSelectCat(),
          DrawAdditiveScores(),
          DrawTriangleMultiplication(),
          DrawOuterProductMean(),
          DrawApart<DrawLinearCrossEntropy>(),
          DrawApart<DrawExpertMatmul>()};
}

}  // namespace tf_fused::testing
