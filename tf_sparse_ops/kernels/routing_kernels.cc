// The kernels that send ids to the workers which have their rows. They need a CPU.
#include <algorithm>

#include "tf_sparse_ops/cpu/routing.h"
#include "tf_sparse_ops/kernels/slice_kernel.h"
#include "tf_sparse_ops/kernels/words.h"

namespace tso {
namespace {

using cpu::Words;

constexpr int64_t kMostWorkers = 1 << 16;

absl::Status CheckOneEach(const char* name, int64_t count, int64_t features) {
  return ToAbsl(CheckShape(name, Shape{count}, {features}, "the list of features"));
}

class RouteBags : public DeviceKernel {
 public:
  explicit RouteBags(OpKernelConstruction* context) : DeviceKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("N", &count_));
    OP_REQUIRES_OK(context, context->GetAttr("workers", &workers_));
    OP_REQUIRES_OK(context, context->GetAttr("limits", &limits_));
    OP_REQUIRES_OK(context, context->GetAttr("mask_zero", &mask_zero_));
    OP_REQUIRES_OK(context, context->GetAttr("merges", &merges_));
    OP_REQUIRES_OK(context, CheckOneEach("indices", context->num_inputs() - count_, count_));
    OP_REQUIRES_OK(context, CheckOneEach("limits", limits_.size(), count_));
    OP_REQUIRES_OK(context, CheckOneEach("mask_zero", mask_zero_.size(), count_));
    OP_REQUIRES_OK(context, CheckOneEach("merges", merges_.size(), count_));
    OP_REQUIRES(context, workers_ <= kMostWorkers,
                ToAbsl(InvalidArgument("workers = ", workers_, " is above ", kMostWorkers, ".")));
  }

  absl::Status Run(OpKernelContext* context, Device&) override {
    std::vector<cpu::Feature> features;
    for (int i = 0; i < count_; ++i) {
      const Tensor& ids = context->input(i);
      Words splits;
      TF_RETURN_IF_ERROR(ToWords("splits", context->input(count_ + i), &splits));
      features.push_back(
          {ToBuffer(ids), ids.NumElements(), splits, limits_[i], mask_zero_[i], merges_[i]});
    }
    std::vector<cpu::Route> routes(count_);
    std::vector<Status> statuses(count_);
    IntraOpThreads(context).For(count_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) statuses[i] = routes[i].Build(features[i], workers_);
    });
    for (const Status& status : statuses) TF_RETURN_IF_ERROR(ToAbsl(status));
    TF_RETURN_IF_ERROR(WriteMessages(context, routes));
    Words summary;
    TF_RETURN_IF_ERROR(Output(context, 1, {3, count_}, &summary));
    for (int i = 0; i < count_; ++i) {
      summary[i] = 0;
      for (int64_t w = 0; w < workers_; ++w) summary[i] = Max(summary[i], routes[i].Pieces(w));
      summary[count_ + i] = routes[i].bad_id().has_value();
      summary[2 * count_ + i] = routes[i].bad_id().value_or(0);
      TF_RETURN_IF_ERROR(WritePicks(context, 2 + i, routes[i].picks()));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status WriteMessages(OpKernelContext* context, const std::vector<cpu::Route>& routes) {
    int64_t longest = 0;
    for (int64_t worker = 0; worker < workers_; ++worker) {
      int64_t length = 0;
      for (const cpu::Route& route : routes) length += route.Words(worker);
      longest = Max(longest, length);
    }
    Words messages;
    TF_RETURN_IF_ERROR(Output(context, 0, {workers_, longest}, &messages));
    for (int64_t worker = 0; worker < workers_; ++worker) {
      int64_t* end = messages.data + worker * longest;
      for (const cpu::Route& route : routes) end = route.Write(worker, end);
      std::fill(end, messages.data + (worker + 1) * longest, 0);
    }
    return absl::OkStatus();
  }

  static absl::Status WritePicks(OpKernelContext* context, int index,
                                 const std::vector<cpu::Pick>& picks) {
    using cpu::Pick;
    Words output;
    TF_RETURN_IF_ERROR(Output(context, index, {5, static_cast<int64_t>(picks.size())}, &output));
    for (auto field : {&Pick::bag, &Pick::worker, &Pick::piece, &Pick::position, &Pick::ids}) {
      for (const Pick& pick : picks) *output.data++ = pick.*field;
    }
    return absl::OkStatus();
  }

  int count_;
  int64_t workers_;
  std::vector<int64_t> limits_;
  std::vector<bool> mask_zero_, merges_;
};

class ReceiveBags : public DeviceKernel {
 public:
  explicit ReceiveBags(OpKernelConstruction* context) : DeviceKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("merges", &merges_));
    OP_REQUIRES_OK(context, CheckOneEach("merges", merges_.size(), context->num_outputs() / 3));
  }

  absl::Status Run(OpKernelContext* context, Device&) override {
    const Tensor& all = context->input(0);
    const int count = merges_.size();
    Words pieces;
    TF_RETURN_IF_ERROR(ToWords("pieces", context->input(1), &pieces));
    TF_RETURN_IF_ERROR(CheckOneEach("pieces", pieces.count, count));
    if (all.dims() != 2 || all.NumElements() == 0 || all.dim_size(0) > kMostWorkers) {
      return ToAbsl(InvalidArgument("messages has shape ", ToShape(all.shape()),
                                    ", but needs a row from each worker."));
    }
    const int64_t workers = all.dim_size(0), length = all.dim_size(1);
    std::vector<Words> messages;
    for (int64_t w = 0; w < workers; ++w) {
      messages.push_back({static_cast<int64_t*>(all.data()) + w * length, length});
    }
    std::vector<cpu::Asked> asked(workers);
    for (int i = 0; i < count; ++i) {
      int64_t total = 0;
      for (int64_t w = 0; w < workers; ++w) {
        TF_RETURN_IF_ERROR(ToAbsl(asked[w].Read(merges_[i], pieces[i], &messages[w])));
        total += asked[w].ids.count;
      }
      if (pieces[i] > length) return absl::InvalidArgumentError("No message has so many pieces.");
      Words ids, splits, repeats;
      TF_RETURN_IF_ERROR(Output(context, i, {total}, &ids));
      TF_RETURN_IF_ERROR(Output(context, count + i, {workers * pieces[i] + 1}, &splits));
      TF_RETURN_IF_ERROR(Output(context, 2 * count + i, {merges_[i] ? total : 0}, &repeats));
      cpu::JoinAsked(asked, merges_[i], pieces[i], ids.data, splits.data, repeats.data);
    }
    return absl::OkStatus();
  }

 private:
  std::vector<bool> merges_;
};

REGISTER_KERNEL_BUILDER(Name("TensorRouteBags").Device(tensorflow::DEVICE_CPU), RouteBags);
REGISTER_KERNEL_BUILDER(Name("TensorReceiveBags").Device(tensorflow::DEVICE_CPU), ReceiveBags);

}  // namespace
}  // namespace tso
