// Parses an einsum equation, and checks it against the shapes of its operands.
#include "cc/core/ops/einsum/equation.h"

namespace tf_fused {
namespace {

bool IsLetter(int code) { return ('a' <= code && code <= 'z') || ('A' <= code && code <= 'Z'); }

// One operand's subscripts, or the output's, as written.
struct Term {
  Labels letters;
  int ellipsis = -1;  // How many letters precede the ellipsis, or -1 if there is none.

  Labels Expand(int ellipsis_rank) const {
    Labels labels;
    for (int i = 0; i <= letters.size(); ++i) {
      if (i == ellipsis) {
        for (int from_end = ellipsis_rank; from_end-- > 0;) labels.push_back(from_end);
      }
      if (i < letters.size()) labels.push_back(letters[i]);
    }
    return labels;
  }
};

class Parser {
 public:
  Parser(std::string_view text, Span<const Shape> shapes, Equation& equation)
      : text_(text), shapes_(shapes), equation_(equation) {}

  Status Parse() {
    TF_FUSED_REQUIRE(shapes_.size() <= kMaxOperands, "einsum got ", shapes_.size(),
                     " operands, but the limit is ", kMaxOperands);
    const size_t arrow = text_.find("->");
    std::string_view inputs = text_.substr(0, arrow);
    const int terms = 1 + static_cast<int>(std::count(inputs.begin(), inputs.end(), ','));
    if (terms != shapes_.size()) {
      return Fail("it has ", terms, " operands, but ", shapes_.size(), " were given");
    }
    equation_.operands.clear();
    std::fill_n(equation_.sizes, kLabelCount, 1);
    for (int i = 0; i < terms; ++i) {
      const size_t comma = std::min(inputs.find(','), inputs.size());
      TF_FUSED_TRY(ParseOperand(inputs.substr(0, comma), i));
      inputs.remove_prefix(std::min(comma + 1, inputs.size()));
    }
    return arrow == text_.npos ? ImplyOutput() : ParseOutput(text_.substr(arrow + 2));
  }

 private:
  template <class... Pieces>
  Status Fail(const Pieces&... pieces) const {
    return Status::Invalid("einsum equation '", text_.substr(0, 400), "': ", pieces...);
  }

  Status ParseTerm(std::string_view text, Term& term) const {
    for (size_t i = 0; i < text.size(); ++i) {
      const int64_t position = text.data() + i - text_.data();
      if (IsLetter(text[i])) {
        if (term.letters.size() == kMaxRank) return Fail("a term has over ", kMaxRank, " labels");
        term.letters.push_back(text[i]);
      } else if (text.substr(i, 3) == "...") {
        if (term.ellipsis >= 0) return Fail("a second ellipsis at position ", position);
        term.ellipsis = term.letters.size();
        i += 2;
      } else if (text[i] < ' ' || text[i] > '~') {
        return Status::Invalid("einsum equation: the character at position ", position,
                               " must be an ASCII letter");
      } else if (text[i] != ' ') {
        return Fail("'", text[i], "' at position ", position, " must be a letter or part of '...'");
      }
    }
    return {};
  }

  Status ParseOperand(std::string_view text, int operand) {
    Term term;
    TF_FUSED_TRY(ParseTerm(text, term));
    const Shape& shape = shapes_[operand];
    if (shape.rank() > kMaxRank) return Fail("operand ", operand, " has rank over ", kMaxRank);
    const int unnamed = shape.rank() - term.letters.size();
    if (unnamed < 0 || (unnamed > 0 && term.ellipsis < 0)) {
      return Fail("operand ", operand, " has shape ", shape, ", but its labels '", text, "' name ",
                  term.letters.size(), " dimensions");
    }
    ellipsis_rank_ = std::max(ellipsis_rank_, unnamed);
    equation_.operands.push_back(term.Expand(unnamed));
    return BindSizes(operand);
  }

  Status BindSizes(int operand) {
    const Labels& labels = equation_.operands[operand];
    const Shape& shape = shapes_[operand];
    for (int i = 0; i < labels.size(); ++i) {
      const char label = static_cast<char>(labels[i]);
      int64_t size = shape[i];
      for (int j = 0; j < i; ++j) {
        if (labels[j] == label && !Unify(size, shape[j])) {
          return Fail("label '", label, "' is repeated in operand ", operand, " of shape ", shape,
                      ", so its sizes ", shape[j], " and ", size, " must be equal");
        }
      }
      ++uses_[labels[i]];
      int64_t& bound = equation_.sizes[labels[i]];
      if (bound == 1) bound = size;
      if (size == 1 || Unify(bound, size)) continue;
      if (!IsLetter(label)) {
        return Fail("'...' covers size ", size, " in operand ", operand, " of shape ", shape,
                    ", which does not broadcast with size ", bound, " in an earlier operand");
      }
      return Fail("label '", label, "' has size ", size, " in operand ", operand, " of shape ",
                  shape, ", but size ", bound, " in an earlier operand");
    }
    return {};
  }

  Status ImplyOutput() {
    Term term;
    term.ellipsis = 0;
    for (int label = 'A'; label <= 'z'; ++label) {
      if (uses_[label] != 1) continue;
      if (term.letters.size() == kMaxRank) return Fail("the output has over ", kMaxRank, " labels");
      term.letters.push_back(label);
    }
    return SetOutput(term);
  }

  Status ParseOutput(std::string_view text) {
    Term term;
    TF_FUSED_TRY(ParseTerm(text, term));
    for (uint8_t label : term.letters) {
      const char letter = static_cast<char>(label);
      if (uses_[label] == 0) return Fail("output label '", letter, "' is in no operand");
      if (std::count(term.letters.begin(), term.letters.end(), label) > 1) {
        return Fail("output label '", letter, "' is repeated");
      }
    }
    if (ellipsis_rank_ > 0 && term.ellipsis < 0) {
      return Fail("the output needs '...' for the ", ellipsis_rank_, " unnamed dimensions");
    }
    return SetOutput(term);
  }

  Status SetOutput(const Term& term) {
    if (term.letters.size() + ellipsis_rank_ > kMaxRank) {
      return Fail("the output has over ", kMaxRank, " dimensions");
    }
    equation_.output = term.Expand(ellipsis_rank_);
    return {};
  }

  std::string_view text_;
  Span<const Shape> shapes_;
  Equation& equation_;
  int ellipsis_rank_ = 0;
  int uses_[kLabelCount] = {};
};

}  // namespace

Shape Equation::OutputShape() const {
  Shape shape;
  for (uint8_t label : output) shape.push_back(sizes[label]);
  return shape;
}

Status ParseEquation(std::string_view text, Span<const Shape> shapes, Equation& equation) {
  return Parser(text, shapes, equation).Parse();
}

}  // namespace tf_fused
