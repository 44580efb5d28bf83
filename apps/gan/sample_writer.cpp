#include "apps/gan/sample_writer.h"

#include <cmath>

#include "cairn/autograd/ops.h"
#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/file.h"

namespace cairn::apps {
namespace {

constexpr size_t kMaxPoints = 512;

/// With a white line around each image.
std::string encode_grid(const Tensor& images) {
  const int64_t colors = images.size(1), cell = images.size(2) + 2, columns = SampleWriter::kColumns;
  std::vector<uint8_t> pixels(columns * cell * columns * cell * colors, 255);
  // Not a tensor, so that the grid does not count against the budget.
  for (int64_t i = 0; i < images.size(0); ++i) {
    const std::vector<float> values = images[i].permute({1, 2, 0}).to_vector();
    const int64_t top = i / columns * cell + 1, left = i % columns * cell + 1, row = (cell - 2) * colors;
    for (int64_t k = 0; k < std::ssize(values); ++k) {
      const float value = std::fmin(std::fmax(values[k], -1.0F), 1.0F);
      pixels[((top + k / row) * columns * cell + left) * colors + k % row] =
          static_cast<uint8_t>(std::lrint((value + 1) * 127.5));
    }
  }
  return encode_png(pixels, columns * cell, columns * cell, colors);
}

/// 1, 2 or 5 times a power of ten, so that at most 6 of them cover `range`.
double choose_tick(double range) {
  const double power = std::pow(10, std::floor(std::log10(range / 6)));
  for (const double factor : {1, 2, 5}) {
    if (6 * factor * power >= range) return factor * power;
  }
  return 10 * power;
}

bool is_sample_writer_file(const std::string& name) {
  return name == "real.png" || name == "loss.svg" || name == "samples.png" ||
         (name.starts_with("samples-") && name.ends_with(".png"));
}

}  // namespace

SampleWriter::SampleWriter(Run& run, std::filesystem::path directory)
    : run_(run), directory_(std::move(directory)) {
  run.set_result_directory({"--out", directory_, is_sample_writer_file});
  run.state().add("losses", *this);
}

void SampleWriter::record(double discriminator_loss, double generator_loss) {
  if (steps_ == stride_ * static_cast<int64_t>(kMaxPoints)) {
    for (size_t i = 0; i < kMaxPoints / 2; ++i)
      points_[i] = {points_[2 * i][0] + points_[2 * i + 1][0], points_[2 * i][1] + points_[2 * i + 1][1]};
    points_.resize(kMaxPoints / 2);
    stride_ *= 2;
  }
  if (steps_++ % stride_ == 0) points_.emplace_back();
  points_.back()[0] += discriminator_loss;
  points_.back()[1] += generator_loss;
}

void SampleWriter::write(const std::string& name, const std::function<std::string()>& contents) const {
  run_.run_on_leader([&] { in_context("--out", [&] { write_file(directory_ / name, contents()); }); });
}

void SampleWriter::write_real_images(const ImageBatches& images) const {
  const int64_t count = std::min(kCount, images.count());
  write("real.png", [&] { return encode_grid(images.at(arange(count) * (images.count() / count))); });
}

void SampleWriter::write_samples(const Tensor& samples) const {
  write(fmt::format("samples-{:06}.png", steps_), [&] { return encode_grid(samples); });
  write("loss.svg", [&] { return plot(); });
}

void SampleWriter::finish(const Tensor& samples) const {
  write_samples(samples);
  write("samples.png", [&] { return encode_grid(samples); });
  print_line("Samples are in {}, beside real.png and loss.svg.", (directory_ / "samples.png").string());
}

std::string SampleWriter::plot() const {
  constexpr double kLeft = 56, kWidth = 560, kBottom = 310, kHeight = 270;
  std::vector<std::array<double, 3>> means;  // Both losses, and the step.
  double highest = 1e-3;
  for (int64_t i = 0; i < std::ssize(points_); ++i) {
    const auto count = static_cast<double>(std::min(stride_, steps_ - i * stride_));
    means.push_back(
        {points_[i][0] / count, points_[i][1] / count, static_cast<double>(i * stride_) + (count + 1) / 2});
    highest = std::max({highest, means.back()[0], means.back()[1]});
  }
  const double last = std::max(static_cast<double>(steps_), 1.0);
  const double x_tick = std::max(choose_tick(last), 1.0), y_tick = choose_tick(highest),
               y_ticks = std::ceil(highest / y_tick);
  const auto to_x = [&](double step) { return kLeft + kWidth * step / last; };
  const auto to_y = [&](double loss) { return kBottom - kHeight * loss / (y_ticks * y_tick); };
  const auto label = [](double x, double y, std::string_view anchor, const std::string& text,
                        std::string_view color = "#444") {
    return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}' fill='{}'>{}</text>\n", x, y, anchor,
                       color, text);
  };

  std::string svg =
      "<svg xmlns='http://www.w3.org/2000/svg' width='640' height='360' font-family='sans-serif' "
      "font-size='13'>\n"
      "<rect width='640' height='360' fill='white'/>\n";
  for (int i = 0; i <= y_ticks; ++i) {
    svg += fmt::format("<path d='M{} {:.1f}h{}' stroke='#ddd'/>\n", kLeft, to_y(i * y_tick), kWidth);
    svg += label(kLeft - 8, to_y(i * y_tick) + 4, "end", fmt::format("{:g}", i * y_tick));
  }
  for (int i = 0; i * x_tick <= last; ++i)
    svg += label(to_x(i * x_tick), kBottom + 18, "middle", fmt::format("{:.0f}", i * x_tick));
  svg += label(kLeft + kWidth / 2, kBottom + 40, "middle", "step");
  for (const int line : {0, 1}) {
    const std::string_view color = line == 0 ? "#1f6fb4" : "#d9600b";
    svg += label(kLeft + 160 * line, 24, "start", line == 0 ? "discriminator loss" : "generator loss", color);
    svg += fmt::format("<polyline fill='none' stroke='{}' points='", color);
    for (const std::array<double, 3>& mean : means)
      svg += fmt::format("{:.1f},{:.1f} ", to_x(mean[2]), to_y(mean[line]));
    svg += "'/>\n";
  }
  return svg + "</svg>\n";
}

Json SampleWriter::state() const { return {{"steps", steps_}, {"stride", stride_}, {"sums", points_}}; }

void SampleWriter::load_state(const Json& state) {
  const auto steps = json_get<int64_t>(state, "steps"), stride = json_get<int64_t>(state, "stride");
  std::vector<std::array<double, 2>> points = json_member(state, "sums");
  check(
      steps >= 0 && stride > 0 && points.size() <= kMaxPoints && std::ssize(points) == ceil_div(steps, stride),
      "{} points do not cover {} steps in strides of {}", points.size(), steps, stride);
  points_ = std::move(points);
  steps_ = steps;
  stride_ = stride;
}

}  // namespace cairn::apps
