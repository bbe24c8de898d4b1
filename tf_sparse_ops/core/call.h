// A call: any number of updates, each described by a line of text. docs/ops.md has the format.
//
//   Adagrad var=0 accum=1 lr=0 grad=1 indices=2 index_axes=0 slot_layout=parent
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "tf_sparse_ops/core/update_spec.h"

namespace tso {

class UpdateLine {
 public:
  // The line may refer to `variables` variables and `inputs` inputs.
  Status Parse(std::string_view text, int64_t variables, int64_t inputs);

  const UpdateSpec& spec() const { return spec_; }

  // Finds the arrays that the line names. The result refers to its arguments.
  FindArray Among(const Arrays& variables, const Arrays& inputs) const;

 private:
  struct Operand {
    std::string name;
    bool is_variable;
    int64_t place;
  };

  Status ParseField(std::string_view name, std::string_view value, int64_t variables,
                    int64_t inputs);

  UpdateSpec spec_;
  std::vector<Operand> operands_;
};

// Parses one update from each line of `text`.
Status ParseCall(std::string_view text, int64_t variables, int64_t inputs,
                 std::vector<UpdateLine>* lines);

// Checks every update, and lists the jobs of those that are not idle.
Status BindCall(const std::vector<UpdateLine>& lines, const Arrays& variables, const Arrays& inputs,
                std::vector<UpdateJob>* jobs);

}  // namespace tso
