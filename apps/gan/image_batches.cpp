#include "apps/gan/image_batches.h"

#include <cmath>
#include <random>

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"

namespace cairn::apps {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kShapeCount = int64_t{1} << 30;

/// How far a point is outside a disc, a square or a triangle around the origin; negative inside it.
double distance_to_shape(int kind, double x, double y, double radius) {
  if (kind == 0) return std::sqrt(x * x + y * y) - radius;
  if (kind == 1) return std::max(std::abs(x), std::abs(y)) - 0.85 * radius;
  return std::max(y - 0.85 * radius, (2 * std::abs(x) - y - radius) / std::sqrt(5));
}

/// One bright shape on a dark background. Its kind, size, position and hue follow from `index`.
void draw_shape(int64_t index, int64_t side, uint8_t* output) {
  constexpr double kBackground = 24;
  std::mt19937 bits(index);
  const auto draw_uniform = [&](double low, double high) {
    return low + (high - low) * std::ldexp(bits(), -32);
  };
  const auto length = static_cast<double>(side);
  const int kind = static_cast<int>(draw_uniform(0, 3));
  const double radius = draw_uniform(0.3, 0.4) * length;
  const double centre_x = draw_uniform(radius, length - radius),
               centre_y = draw_uniform(radius, length - radius);
  const double hue = draw_uniform(0, 6);
  std::array<double, 3> color{};
  for (int c = 0; c < 3; ++c)
    color[c] = 48 + 200 * std::clamp(2 - std::abs(std::remainder(hue - 2 * c, 6)), 0.0, 1.0);
  for (int y = 0; y < side; ++y) {
    for (int x = 0; x < side; ++x) {
      const double coverage =
          std::clamp(0.5 - distance_to_shape(kind, x + 0.5 - centre_x, y + 0.5 - centre_y, radius), 0.0, 1.0);
      for (const double value : color)
        *output++ = static_cast<uint8_t>(kBackground + coverage * (value - kBackground));
    }
  }
}

ImageSet read_images(const fs::path& path, int64_t side, const ImageReadOptions& options) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return read_idx(path, side, options);
  check(!fs::equivalent(path, options.excluded_directory, ignored),
        "{} is --out too, so samples would mix with the images", path.string());
  return read_image_directory(path, side, options);
}

}  // namespace

ImageBatches::ImageBatches(Run& run, std::string path, int64_t side, ImageReadOptions options)
    : description_("coloured shapes") {
  set_.side = side;
  options.marker_name = kRunIdName;
  Json& identity = run.notes()["data"];
  const Json saved = identity;
  const bool is_path_provided = !path.empty();
  if (run.resumed() && !is_path_provided) path = json_get<std::string>(saved, "path");
  if (!path.empty()) {
    set_ = in_context(
        is_path_provided ? "--data" : "the saved run's images cannot be read; specify them with --data",
        [&] { return read_images(path, side, options); });
    run.get_output_guard().add_input_files([this](const PathVisitor& visit) { set_.for_each_path(visit); });
    description_ = fmt::format("{} {} image{} from {}", count(), colors() == 1 ? "grey" : "colour",
                               count() == 1 ? "" : "s", path);
    if (set_.skipped_file_count > 0)
      description_ += fmt::format(" (other files skipped: {})", set_.skipped_file_count);
  }
  identity = {{"path", path.empty() ? "" : fs::absolute(path).string()},
              {"fnv1a", nn::fingerprint(set_.pixels)}};
  check(!run.resumed() || json_member(saved, "fnv1a") == identity["fnv1a"],
        "--data: the saved run was not trained on these {}, or they have changed", description_);
}

int64_t ImageBatches::count() const { return set_.count() == 0 ? kShapeCount : set_.count(); }

Tensor ImageBatches::at(const Tensor& indices) const {
  const int64_t length = set_.image_bytes();
  std::vector<uint8_t> bytes(indices.numel() * length);
  uint8_t* output = bytes.data();
  for (const int64_t index : indices.to_vector<int64_t>()) {
    if (set_.count() == 0) {
      draw_shape(index, set_.side, output);
    } else {
      set_.pixels.read_at(index * length, output, length);
    }
    output += length;
  }
  // The channels stay last in memory, which is the layout that convolutions use.
  const Tensor values = tensor(bytes, {indices.numel(), set_.side, set_.side, colors()}, {DType::f32});
  return (values / 127.5 - 1).permute({0, 3, 1, 2});
}

}  // namespace cairn::apps
