// Rows for convolution.h and channel_norm.h.
#include "tests/ops/cases.h"

namespace cairn::test {
namespace {

constexpr Interpolation kBilinear = Interpolation::bilinear;

/// In evaluation, with running statistics that differ by channel.
Tensor running_norm(T x, T weight, T bias, const AfterNorm& after = {}) {
  const Tensor steps = remainder(arange(0, x.size(1), 1, {DType::i64, x.device()}), 4).to(x.dtype());
  BatchStatistics running{steps / 8, steps + 0.5};
  return batch_norm(x, &running, weight, bias, {.training = false}, after);
}

}  // namespace

std::vector<Case> image_cases() {
  // clang-format off
  return {
    {"conv2d", "real:a2cb real:2233 real:2", "F.conv2d(x, y, z, padding=1)",
     [](T x, T y, T z) { return conv2d(x, y, z, {.padding = 1}); }},
    {"conv2d_strided", "real:12c4 real:d223", "F.conv2d(x, y, None, (2, 3), (2, 1), (2, 1))",
     [](T x, T y) { return conv2d(x, y, {}, {{2, 3}, {2, 1}, {2, 1}}); }},
    {"conv2d_pointwise", "real:a32b real:d311 real:d", "F.conv2d(x, y, z)",
     [](T x, T y, T z) { return conv2d(x, y, z); }},
    {"conv2d_pointwise_strided", "real:2c3 real:d211", "F.conv2d(x, y, stride=2)",
     [](T x, T y) { return conv2d(x, y, {}, {.stride = 2}); }},
    {"conv2d_groups", "real:a432 real:6222 real:6", "F.conv2d(x, y, z, padding=(0, 1), groups=2)",
     [](T x, T y, T z) { return conv2d(x, y, z, {.padding = {0, 1}, .groups = 2}); }},
    {"conv2d_depthwise", "real:1b33 real:b133", "F.conv2d(x, y, padding=1, groups=len(y))",
     [](T x, T y) { return conv2d(x, y, {}, {.padding = 1, .groups = y.size(0)}); }},
    {"conv2d_twice", "real:a232 real:2233", "F.conv2d(x, y, padding=1) + F.conv2d(x, y, padding=2, dilation=2)",
     [](T x, T y) { return conv2d(x, y, {}, {.padding = 1}) + conv2d(x, y, {}, {.padding = 2, .dilation = 2}); },
     Trait::cancels},
    {"conv1d", "real:a4c real:223 real:2", "F.conv1d(x, y, z, 2, 2, 2, 2)",
     [](T x, T y, T z) { return conv1d(x, y, z, {2, 2, 2, 2}); }},
    {"conv_transpose2d", "real:1b2a real:b233 real:2", "F.conv_transpose2d(x, y, z, 2, 1, 1)",
     [](T x, T y, T z) { return conv_transpose2d(x, y, z, {2, 1, 1}); }},
    {"conv_transpose2d_dilated", "real:a422 real:4122", "F.conv_transpose2d(x, y, None, (1, 2), 0, (2, 0), 2, 3)",
     [](T x, T y) { return conv_transpose2d(x, y, {}, {{1, 2}, 0, {2, 0}, 3, 2}); }},

    {"max_pool2d", "real:1acd", "F.max_pool2d(x, 3, 2, 1)",
     [](T x) { return max_pool2d(x, 3, {.stride = 2, .padding = 1}); }},
    {"max_pool2d_dilated", "real:a2c5", "F.max_pool2d(x, (2, 3), (2, 1), (0, 1), 2, True)",
     [](T x) { return max_pool2d(x, {2, 3}, {Size2{2, 1}, {0, 1}, 2, true}); }},
    {"avg_pool2d", "real:acd", "F.avg_pool2d(x, 2)", [](T x) { return avg_pool2d(x, 2); }},
    {"avg_pool2d_padded", "real:a1cd", "F.avg_pool2d(x, 3, 2, 1, True)",
     [](T x) { return avg_pool2d(x, 3, {2, 1, true}); }},
    {"avg_pool2d_inside", "real:12cd", "F.avg_pool2d(x, (2, 3), 2, 1, True, False)",
     [](T x) { return avg_pool2d(x, {2, 3}, {2, 1, true, false}); }},
    {"adaptive_max_pool2d", "real:1acd", "F.adaptive_max_pool2d(x, (3, 2))",
     [](T x) { return adaptive_max_pool2d(x, {3, 2}); }},
    {"adaptive_avg_pool2d", "real:1acb", "F.adaptive_avg_pool2d(x, (3, 4))",
     [](T x) { return adaptive_avg_pool2d(x, {3, 4}); }},
    {"interpolate_nearest", "real:a2b2", "F.interpolate(x, scale_factor=2)",
     [](T x) { return interpolate(x, {.scale_factor = 2}); }},
    {"interpolate_nearest_size", "real:1ac3", "F.interpolate(x, (3, 7))",
     [](T x) { return interpolate(x, {.size = Size2{3, 7}}); }},
    {"interpolate_bilinear", "real:1abd", "F.interpolate(x, scale_factor=1.7, mode='bilinear')",
     [](T x) { return interpolate(x, {.scale_factor = 1.7, .mode = kBilinear}); }},
    {"interpolate_corners", "real:a1cb", "F.interpolate(x, (3, 5), mode='bilinear', align_corners=True)",
     [](T x) { return interpolate(x, {.size = Size2{3, 5}, .mode = kBilinear, .align_corners = true}); }},

    {"batch_norm", "real:ab23 real:b real:b", "F.batch_norm(x, None, None, y, z, True)",
     [](T x, T y, T z) { return batch_norm(x, nullptr, y, z); }},
    {"batch_norm_rows", "real:cb", "F.batch_norm(x, None, None, training=True, eps=0.1)",
     [](T x) { return batch_norm(x, nullptr, {}, {}, {.eps = 0.1}); }},
    {"batch_norm_relu", "real:ab5 real:b real:b", "F.batch_norm(x, None, None, y, z, True).relu()",
     [](T x, T y, T z) { return batch_norm(x, nullptr, y, z, {}, {.relu = true}); }},
    {"batch_norm_residual", "real:ab5 real:b real:b real:ab5", "(F.batch_norm(x, None, None, y, z, True) + u).relu()",
     [](T x, T y, T z, T u) { return batch_norm(x, nullptr, y, z, {}, {u, true}); }},
    {"batch_norm_running", "real:ab2 real:b real:b real:ab2",
     "F.batch_norm(x, (s := torch.arange(len(y)).double() % 4) / 8, s + 0.5, y, z) + u",
     [](T x, T y, T z, T u) { return running_norm(x, y, z, {.residual = u}); }},
    {"group_norm", "real:a631 real:6 real:6", "F.group_norm(x, 2, y, z)",
     [](T x, T y, T z) { return group_norm(x, 2, y, z); }},
    {"group_norm_residual", "real:2b5 real:b real:2b5", "(F.group_norm(x, 1, y, None, 0.1) + z).relu()",
     [](T x, T y, T z) { return group_norm(x, 1, y, {}, 0.1, {z, true}); }},
  };
  // clang-format on
}

}  // namespace cairn::test
