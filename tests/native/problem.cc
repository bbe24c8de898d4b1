#include "tests/native/problem.h"

#include <algorithm>

#include "tests/native/check.h"

namespace tso::test {
namespace {

constexpr DType kFloatTypes[] = {DType::kHalf, DType::kBfloat16, DType::kFloat, DType::kDouble};
constexpr DType kWordTypes[] = {DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64};
constexpr int64_t kGaps = 6, kStep = 20;

// Now and then one array is misaligned, which alone must keep a job off the packed path.
int Shift(Random& random) { return random.OneIn(20) ? random.Pick({1, 2, 4}) : 0; }

Array Filled(DType dtype, int64_t count, double low, double high, Random& random) {
  Array array(dtype, count, Shift(random));
  for (int64_t i = 0; i < count; ++i) array.Set(i, random.Real(low, high));
  return array;
}

Array Integers(const std::vector<int64_t>& values, Random& random) {
  const bool narrow = std::all_of(values.begin(), values.end(),
                                  [](int64_t value) { return value == int32_t(value); });
  Array array(narrow && random.OneIn(2) ? DType::kInt32 : DType::kInt64, values.size());
  for (size_t i = 0; i < values.size(); ++i) array.SetBits(i, values[i]);
  return array;
}

// Values are large enough that every term of a formula shows, even in bfloat16.
Array Hyperparameter(const std::string& name, Random& random) {
  if (name == "global_step") return Integers({3}, random);
  if (name == "step") return Integers({kStep}, random);
  if (name == "restart") return Integers({kStep - kGaps}, random);
  const DType dtype = random.Pick<DType>({DType::kFloat, DType::kDouble});
  if (name == "lr_power") return Filled(dtype, 1, random.OneIn(2) ? -0.5 : -0.8, -0.5, random);
  const bool small = name == "lr" || name == "alpha" || name == "epsilon" || name == "l1" ||
                     name == "l2" || name == "shrink" || name == "l2_shrinkage";
  return small ? Filled(dtype, 1, 0.1, 0.3, random) : Filled(dtype, 1, 0.6, 0.9, random);
}

int64_t MostRepeats(const Geometry& geometry) {
  std::map<int64_t, int64_t> counts;
  int64_t most = 1;
  for (int64_t id : geometry.ids) most = std::max(most, ++counts[id]);
  return geometry.spec.index_axes.size() == 1 ? most : 1;
}

void Visit(Problem& p, const std::function<void(Problem&)>& visit) {
  current_case = Join(InfoOf(p.rule).name, " dtypes ", int(p.var.dtype()), int(p.slots[0].dtype()),
                      int(p.grad.dtype()), " slots_like_parent ", p.slots_like_parent, " preview ",
                      p.preview.count(), " ", p.geometry.Describe());
  visit(p);
}

}  // namespace

std::vector<DTypes> AllDTypes() {
  std::vector<DTypes> all;
  for (DType var : kFloatTypes) {
    all.push_back({var, var, var});
    if (SizeOf(var) > 2) continue;
    all.push_back({var, DType::kFloat, var});
    all.push_back({var, var, DType::kFloat});
    all.push_back({var, DType::kFloat, DType::kFloat});
  }
  return all;
}

Problem::Problem(RuleId rule, Geometry given, DTypes dtypes, bool like_parent, Random& random)
    : geometry(std::move(given)), rule(rule), slots_like_parent(like_parent) {
  const RuleInfo& info = InfoOf(rule);
  geometry.spec.by_rows = info.by_rows;
  if (info.by_rows && geometry.gathered()) {
    geometry.spec.index_position = 0;
    slots_like_parent &= geometry.spec.index_axes == Shape{0};
  }
  selection = Select(geometry);
  const int64_t whole = Product(geometry.parent), part = selection.offsets.size();

  for (bool& flag : flags) flag = random.OneIn(2);
  indices = Integers(geometry.ids, random);
  var = Filled(dtypes.var, whole, -1, 1, random);
  for (int s = 0; s < info.slots; ++s) {
    const std::string_view name = Word(info.signature.inputs, 1 + s);
    const bool is_signed = name == "m" || name == "mg" || name == "mom" || name == "linear" ||
                           name == "gradient_accumulator";
    // Each slot has a dtype of its own.
    const DType dtype = s > 0 && random.OneIn(4) ? dtypes.grad : dtypes.slots;
    slots[s] = Filled(dtype, slots_like_parent ? whole : part, is_signed ? -0.5 : 0.5,
                      is_signed ? 0.5 : 1.5, random);
  }
  if (info.has_gradient) {
    const double scale = 1 / std::sqrt(MostRepeats(geometry));  // Keeps sums near 1.
    grad = Filled(dtypes.grad, part, -scale, scale, random);
  }
  for (int i = info.Variables(); i < CountWords(info.signature.inputs); ++i) {
    const std::string name(Word(info.signature.inputs, i));
    if (!Signature::IsGradient(name)) scalars[name] = Hyperparameter(name, random);
  }
  weight_decay = Filled(kFloatTypes[random.Int(0, 3)], 1, 0, random.OneIn(3) ? 0 : 0.5, random);

  if (!info.by_rows) return;
  const Shape& shape = slots_like_parent ? geometry.parent : selection.shape;
  const int64_t rows = shape.empty() ? 1 : shape[0];
  if (info.row_state == RowState::kSquares) {
    row_slot = Filled(dtypes.slots, rows, 0.5, 1.5, random);
    return;
  }
  row_slot = Array(DType::kDouble, rows);
  for (int64_t row = 0; row < rows; ++row) row_slot.Set(row, kStep - random.Int(-1, kGaps + 1));
  ratios = Filled(DType::kDouble, random.Pick({1, 4, 5, 9}), 0.5, 1, random);
  history =
      Filled(DType::kDouble, kGaps * (rules::History::kFactors + ratios.count()), 0.1, 0.9, random);
}

void Problem::AskForPreview(Random& random) {
  preview = Array(var.dtype(), selection.offsets.size(), Shift(random));
}

UpdateJob Problem::Update() {
  const RuleInfo& info = InfoOf(rule);
  UpdateJob job;
  Shape shape;
  CHECK_OK(ResolveRegion(geometry.parent, geometry.spec, &job.region, &shape));
  CHECK(shape == selection.shape, ToText(shape));
  job.rule = rule;
  job.indices = indices.buffer();
  job.var = var.buffer();
  for (int s = 0; s < kMaxSlots; ++s) job.slots[s] = slots[s].buffer();
  job.row_slot = row_slot.buffer();
  job.grad = grad.buffer();
  job.preview = preview.buffer();
  job.slots_like_parent = slots_like_parent;
  job.skip_bad_ids = true;
  for (const auto& [name, value] : scalars) {
    job.arguments.scalars[info.signature.FindScalar(name, info.Variables())] = value.buffer();
  }
  std::copy_n(flags, kMaxFlags, job.arguments.flags);
  job.arguments.weight_decay = weight_decay.buffer();
  job.arguments.history = {history.buffer().As<double>(), ratios.buffer().As<double>(), kGaps,
                           ratios.count()};
  return job;
}

CopyJob Problem::Copy(bool to_parent, int sign) {
  return {Update().region, indices.buffer(), var.buffer(), grad.buffer(), to_parent, true, sign};
}

bool Problem::HasAmbiguousSlots() const {
  return selection.has_repeat && !selection.offsets.empty() && !slots_like_parent &&
         InfoOf(rule).Variables() > 1 && preview.count() == 0;
}

std::vector<std::pair<const char*, const Array*>> Problem::Arrays() const {
  return {{"var", &var},         {"slot 0", &slots[0]},   {"slot 1", &slots[1]},
          {"slot 2", &slots[2]}, {"row slot", &row_slot}, {"grad", &grad},
          {"preview", &preview}, {"indices", &indices}};
}

Problem MakeCopy(Geometry geometry, DType dtype, Random& random) {
  Problem problem(RuleId::kAdd, geometry, {dtype, dtype, dtype}, true, random);
  for (Array* array : {&problem.var, &problem.grad}) {
    for (int64_t i = 0; i < array->count(); ++i) array->SetBits(i, random.Bits());
  }
  return problem;
}

void ForEachSmallProblem(RuleId rule, const std::function<void(Problem&)>& visit) {
  Random random(static_cast<int>(rule));
  const bool by_rows = InfoOf(rule).by_rows;
  for (int round = 0; round < (by_rows ? 4 : 1); ++round) {
    for (int kind = 0; kind < static_cast<int>(Kind::kCount); ++kind) {
      for (const DTypes& dtypes : AllDTypes()) {
        for (bool like_parent : {false, true}) {
          Problem problem(rule, MakeGeometry(Kind(kind), random), dtypes, like_parent, random);
          if (round == 3) problem.AskForPreview(random);
          Visit(problem, visit);
        }
      }
    }
  }
}

void ForEachLargeProblem(const std::function<void(Problem&)>& visit) {
  Random random(100);
  const std::vector<DTypes> dtypes = AllDTypes();
  size_t turn = 0;
  for (const Geometry& geometry : LargeGeometries(random)) {
    for (RuleId rule : {RuleId::kAdam, RuleId::kRowwiseAdagrad, RuleId::kAdamCatchUp}) {
      const bool like_parent = random.OneIn(2) || Select(geometry).has_repeat;
      // Adam is in float32 every other time, since narrow types would hide the order of a sum.
      const DTypes types = turn % 6 == 0 ? DTypes{DType::kFloat, DType::kFloat, DType::kFloat}
                                         : dtypes[turn % dtypes.size()];
      ++turn;
      Problem problem(rule, geometry, types, like_parent, random);
      if (rule == RuleId::kAdamCatchUp && random.OneIn(2)) problem.AskForPreview(random);
      Visit(problem, visit);
    }
  }
}

void ForEachCopy(const std::function<void(Problem&)>& visit) {
  Random random(200);
  std::vector<Geometry> geometries = LargeGeometries(random);
  for (int kind = 0; kind < static_cast<int>(Kind::kCount); ++kind) {
    for (int n = 0; n < 120; ++n) geometries.push_back(MakeGeometry(Kind(kind), random));
  }
  for (size_t n = 0; n < geometries.size(); ++n) {
    Problem problem = MakeCopy(geometries[n], kWordTypes[n % 4], random);
    Visit(problem, visit);
  }
}

void CheckSameBits(const Problem& a, const Problem& b) {
  const auto ours = a.Arrays(), theirs = b.Arrays();
  for (size_t n = 0; n < ours.size(); ++n) {
    const Array &x = *ours[n].second, &y = *theirs[n].second;
    if (x.bytes() == y.bytes()) continue;
    for (int64_t i = 0; i < x.count(); ++i) {
      CHECK(x.Bits(i) == y.Bits(i), ours[n].first, "[", i, "]: ", x.Get(i), " and ", y.Get(i));
    }
    CHECK(false, "something wrote in front of ", ours[n].first);
  }
}

}  // namespace tso::test
