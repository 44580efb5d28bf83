// Dynamic loss scaling, which keeps small f16 gradients from rounding to zero.
//
//   scaler.scale(loss).backward();
//   scaler.unscale_(optimizer);            // Only needed to clip or read the gradients.
//   const bool taken = scaler.step(optimizer);
//   scaler.update();
#pragma once

#include <map>

#include "cairn/nn/stateful.h"
#include "cairn/optim/optimizer.h"

namespace cairn::optim {

struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;  ///< The scale grows after this many steps in a row with no overflow.
  bool enabled = true;             ///< If not, the scale is 1 and every step is taken.
  /// The scale stays between these. If they are equal, it is static.
  double min_scale = 0x1p-126, max_scale = 0x1p126;
  /// The scale falls from this many overflows on. They are counted since it last grew or, if
  /// `consecutive_hysteresis`, since the last finite step.
  int64_t hysteresis = 1;
  bool consecutive_hysteresis = false;
};

class GradScaler final : public nn::Stateful {
 public:
  explicit GradScaler(const GradScalerOptions& options = {});

  /// The loss times the scale, in f32 or f64.
  Tensor scale(const Tensor& loss) const;
  /// Divides the optimizer's gradients by the scale, in place, and returns whether their norm is finite. Call
  /// it at most once per optimizer and step, after the last backward pass.
  bool unscale_(const Optimizer& optimizer);
  /// Calls `unscale_` if necessary, then steps unless a gradient overflowed. Returns whether it stepped.
  bool step(Optimizer& optimizer);
  /// Ends a step of all optimizers: lowers the scale after an overflow, and otherwise raises it periodically.
  /// Throws after an overflow if `is_scale_exhausted`, since every later step would be skipped too.
  void update();

  double get_scale() const { return scale_; }
  /// Whether the scale is dynamic, and another overflow would have to lower it below `min_scale`.
  bool is_scale_exhausted() const;

  Json state() const override;
  void load_state(const Json& state) override;

 private:
  struct Progress {
    bool finite = true;
    bool stepped = false;
  };

  GradScalerOptions options_;
  double scale_;
  int64_t finite_step_count_ = 0;
  int64_t overflow_count_ = 0;                     // As far as they count towards the hysteresis.
  std::map<const Optimizer*, Progress> unscaled_;  // Since the last update.
  std::vector<const void*> unscaled_parameters_;   // Likewise; sorted.
};

}  // namespace cairn::optim
