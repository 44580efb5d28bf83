#include "cairn/dist/detail/batch_check.h"

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>

#include "cairn/tensor/detail/map_into.h"
#include "cairn/tensor/io/hash.h"
#include "cairn/tensor/io/json.h"

namespace cairn::dist {
namespace {

constexpr int64_t kProjectionCount = 4;
/// Ranks on different hardware may round differently, so the comparison is not bitwise. A different token
/// changes its projections by about their own magnitude.
constexpr double kRelativeTolerance = 1.0 / 32;

constexpr std::string_view kContextRole = "context";

Array project_rows(const Array& values) {
  const Device device = values.device();
  const int64_t width = values.size(-1), row_count = values.numel() / width;
  const Array weights = Array::workspace({width, kProjectionCount}, values.dtype(), device);
  map_into<formula::Add>(weights, {Generated(RandomKey{}), Generated(Scalar(-0.5))});
  const Array products = Array::workspace({row_count, kProjectionCount}, compute_dtype(values.dtype()), device);
  backend(device).gemm(values.reshaped({row_count, width}), weights, {}, /*accumulate=*/false, products);
  return products.to(DType::f32);
}

std::vector<double> parse_projections(const Json& summary) {
  const Json::binary_t& bytes = summary["projections"].get_binary();
  std::vector<float> values(bytes.size() / sizeof(float));
  std::ranges::copy(bytes, reinterpret_cast<uint8_t*>(values.data()));
  return {values.begin(), values.end()};
}

/// Values that are not finite are skipped: they are the loss scaler's concern.
bool are_close(const std::vector<double>& expected, const std::vector<double>& actual) {
  const double sum_of_squares = std::accumulate(
      expected.begin(), expected.end(), 0.0,
      [](double sum, double value) { return std::isfinite(value) ? sum + value * value : sum; });
  const double root_mean_square = std::sqrt(sum_of_squares / std::max<double>(1, std::ssize(expected)));
  return std::equal(expected.begin(), expected.end(), actual.begin(), actual.end(),
                    [&](double left, double right) {
                      return !std::isfinite(left - right) ||
                             std::abs(left - right) <= kRelativeTolerance * (root_mean_square + std::abs(left));
                    });
}

/// Empty if the summaries match. A sample may be on one rank only, if its budget gave a tensor a new storage.
std::string describe_difference(const Json& expected_summaries, const Json& actual_summaries) {
  for (const Json& expected : expected_summaries) {
    for (const Json& actual : actual_summaries) {
      if (actual["description"] != expected["description"]) continue;
      const auto description = json_get<std::string>(expected, "description");
      if (actual["shape"] != expected["shape"]) {
        return fmt::format("{} differs in shape, {} against {}", description,
                           json_get<std::string>(expected, "shape"), json_get<std::string>(actual, "shape"));
      }
      if (actual["hash"] != expected["hash"] ||
          !are_close(parse_projections(expected), parse_projections(actual)))
        return description + " differs";
    }
  }
  return {};
}

}  // namespace

/// Fixed random projections of each row of a floating array, or else its elements, on their way to the host.
class BatchCheck::Sample {
 public:
  /// `values` may be undefined.
  Sample(const Array& values, std::string description)
      : description(std::move(description)), shape_(values.defined() ? to_string(values.shape()) : "none") {
    if (!values.defined() || values.numel() == 0 || values.dim() == 0) return;
    is_projected_ = is_floating(values.dtype());
    const Array source = is_projected_ ? project_rows(values) : values.contiguous();
    Backend& kernels = backend(values.device());
    Stream& compute = kernels.stream(StreamRole::compute);
    byte_count_ = source.nbytes();
    host_memory_ = kernels.pinned(byte_count_);
    kernels.transfer(host_memory_.get(), source.bytes(), byte_count_, compute);
    copy_end_ = compute.record();
  }
  Sample(const Sample&) = delete;
  Sample& operator=(const Sample&) = delete;
  ~Sample() {
    try {
      wait_for_copy();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the device reports its failure on its next use.
    }
  }

  Json summarize() const {
    wait_for_copy();
    const std::string_view bytes(reinterpret_cast<const char*>(host_memory_.get()), byte_count_);
    const std::string_view projections = is_projected_ ? bytes : "";
    return {{"description", description},
            {"shape", shape_},
            {"hash", is_projected_ ? 0 : hash_bytes(bytes)},
            {"projections", Json::binary(std::vector<uint8_t>(projections.begin(), projections.end()))}};
  }

  const std::string description;

 private:
  void wait_for_copy() const {
    if (copy_end_ && !copy_end_->done()) copy_end_->synchronize();
  }

  std::string shape_;
  bool is_projected_ = false;
  int64_t byte_count_ = 0;
  std::shared_ptr<std::byte> host_memory_;
  std::shared_ptr<const Event> copy_end_;
};

BatchCheck::BatchCheck(ProcessGroup group) : group_(std::move(group)) {}
BatchCheck::~BatchCheck() = default;

int BatchCheck::add_branch(std::string name) {
  branch_names_.push_back(std::move(name));
  return static_cast<int>(branch_names_.size()) - 1;
}

void BatchCheck::observe_input(int branch, const Array& input) {
  const bool starts_pass = was_backward_ || branch <= previous_branch_;
  was_backward_ = false;
  previous_branch_ = branch;
  if (starts_pass) {
    begin_pass();
    take_sample(branch, "input", input);
  }
  seen_.emplace(input.storage()->id(), kContextRole);
}

void BatchCheck::observe_context(int branch, const Array& context) {
  take_sample(branch, kContextRole, context);
}

void BatchCheck::observe_attention(int branch, const nn::AttendOptions& options) {
  const auto sample = [&](std::string_view role, const Tensor& values) {
    if (!values.defined()) return take_sample(branch, role, Array());
    const bool is_per_head = values.dim() >= 3 && values.size(-3) > 1;  // Each rank has its own heads.
    if (!is_per_head) take_sample(branch, role, values.array());
  };
  sample("padding mask", options.padding_mask);
  sample("mask", options.mask);
  sample("bias", options.bias);
  sample("position table", options.rotary.sin);
  const std::vector<int64_t>& lengths = options.document_lengths;
  take_sample(branch, "document packing",
              lengths.empty() ? Array() : Array::from_host(lengths.data(), {std::ssize(lengths)}, DType::i64));
}

void BatchCheck::observe_forward_end(int branch) {
  if (branch + 1 == std::ssize(branch_names_)) compare_samples();
}

void BatchCheck::observe_output_gradient(int branch, const Array& gradient) {
  const bool starts_pass = !was_backward_ || branch >= previous_branch_;
  was_backward_ = true;
  previous_branch_ = branch;
  if (starts_pass) {
    begin_pass();
    take_sample(branch, "output gradient", gradient);
  }
  if (branch == 0) compare_samples();
}

void BatchCheck::begin_pass() {
  compare_samples();  // The previous pass may have ended before its final branch.
  seen_.clear();
}

void BatchCheck::take_sample(int branch, std::string_view role, const Array& values) {
  if (!seen_.emplace(values.defined() ? values.storage()->id() : 0, role).second) return;
  pending_samples_.push_back(
      std::make_unique<Sample>(values, fmt::format("the {} of {}", role, branch_names_[branch])));
}

void BatchCheck::compare_samples() {
  const std::vector<std::unique_ptr<Sample>> samples = std::exchange(pending_samples_, {});
  if (samples.empty()) return;
  Json summaries = Json::array();
  for (const std::unique_ptr<Sample>& sample : samples) summaries.push_back(sample->summarize());
  std::string payload;
  Json::to_msgpack(summaries, payload);
  const std::vector<std::string> payloads = group_.exchange(payload, samples.front()->description);
  for (int rank = 1; rank < group_.size(); ++rank) {
    if (payloads[rank] == payloads[0]) continue;
    const std::string difference =
        describe_difference(Json::from_msgpack(payloads[0]), Json::from_msgpack(payloads[rank]));
    check(
        difference.empty(),
        "tensor_parallel: ranks {} and {} run different batches: {}. The ranks of a tensor-parallel group need "
        "the same inputs, targets and random state; select batches by mesh.data.rank()",
        group_.members()[0], group_.members()[rank], difference);
  }
}

}  // namespace cairn::dist
