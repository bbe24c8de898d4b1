// Checks the arrays of an update and makes a job of them. Every op and XLA handler comes here.
#pragma once

#include <functional>
#include <optional>

#include "tf_sparse_ops/core/array.h"
#include "tf_sparse_ops/core/job.h"

namespace tso {

// What is known of an update before its arrays are.
struct UpdateSpec {
  const RuleInfo* rule = nullptr;
  RegionSpec region;
  std::optional<Shape> var_shape;  // If given, `var` is taken to have this shape.
  bool slots_like_parent = false;
  bool skip_bad_ids = false;
  bool flags[kMaxFlags] = {};
  int64_t rounding_seed = 0;
};

constexpr std::string_view kOtherInputs =
    "indices slot_indices splits weights clip_value weight_decay rounding_step history ratios "
    "clock";

// A variable that an update may take in place of its gradient. See `UpdateJob::grad_like_parent`.
constexpr std::string_view kSum = "grad_sum";

// Gives the array that the rule's signature calls `name`, or null. It is also asked for those of
// `kOtherInputs` and `kSum`, all of which may be absent but for a catch-up's `history` and
// `ratios`.
using FindArray = std::function<const Array*(std::string_view name)>;

// Whether this is a catch-up with an empty history. That changes nothing, and needs no slots.
bool IsIdle(const UpdateSpec& spec, const FindArray& find);

// The region that `spec` selects of `var`, and its shape.
Status BindRegion(const UpdateSpec& spec, const FindArray& find, UpdateJob* job, Shape* shape);

// The whole job, and the shape of its region.
Status BindUpdate(const UpdateSpec& spec, const FindArray& find, UpdateJob* job, Shape* shape);

// A job for each number in `norms`, from the inputs and the attribute of the op TensorBagNorms.
Status BindNorms(const Shape& rows, const Arrays& inputs, const Array& norms,
                 std::vector<UpdateJob>* jobs);

}  // namespace tso
